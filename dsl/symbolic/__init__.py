"""Sizes and host floats as symbols, and the questions about them that a call answers."""
