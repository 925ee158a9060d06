"""Cuts a graph into regions, and writes each as an op."""
