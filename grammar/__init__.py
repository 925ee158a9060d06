"""Text to syntax tree, and the errors that point back at the text."""
