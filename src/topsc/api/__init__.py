"""The public ways to make an op."""
