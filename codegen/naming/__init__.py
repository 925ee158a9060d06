"""What a kernel calls its tensors, loops, sizes and values."""
