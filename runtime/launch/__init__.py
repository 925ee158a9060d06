"""Compiles, caches and launches the kernels of a plan."""
