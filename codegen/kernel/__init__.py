"""A step of a schedule to the kernel IR."""
