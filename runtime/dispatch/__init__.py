"""Runs a program under autograd, tracers and PyTorch's transforms."""
