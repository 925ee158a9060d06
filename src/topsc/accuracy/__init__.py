"""Holds an op against the right answer."""
