"""Syntax tree to tensor graph: sizes, shape checking, gradients and rewrites."""
