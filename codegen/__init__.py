"""Tensor graph to launches of Triton source."""
