"""Graph to pieces: boxes of loops, over each of which a value is one scalar expression."""
