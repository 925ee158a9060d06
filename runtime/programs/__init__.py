"""A graph with its plans, and the programs that derive from it."""
