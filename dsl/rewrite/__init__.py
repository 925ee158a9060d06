"""Rules that simplify a graph, and the driver that applies them."""
