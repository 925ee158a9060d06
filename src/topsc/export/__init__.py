"""Writes ops as a Python module that needs only torch and triton."""
