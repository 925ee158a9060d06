"""Explains an op's plan to people: as text, JSON and HTML."""
