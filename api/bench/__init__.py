"""Measures an op beside eager PyTorch and torch.compile."""
