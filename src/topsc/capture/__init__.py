"""Finds the regions of a PyTorch program that the language covers, and runs them as ops."""
