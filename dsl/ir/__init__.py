"""The tensor graph, and how it is printed."""
