"""What the runtime needs of PyTorch, Triton and Python."""
