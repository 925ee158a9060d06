"""Runs plans on PyTorch tensors: binding, caches, backends, launching and autograd."""
