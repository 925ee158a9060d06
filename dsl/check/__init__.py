"""Checks a file of ops, and makes the graph for each kind of call."""
