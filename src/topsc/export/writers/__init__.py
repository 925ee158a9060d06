"""Writes the text of an exported module."""
