"""The functions that an exported module carries for itself, as source."""
