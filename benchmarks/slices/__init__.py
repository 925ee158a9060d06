"""Runs units of work in processes that may crash or hang, in slices of time that add up."""
