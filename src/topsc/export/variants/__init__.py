"""Decides which calls an exported module serves, and plans them."""
