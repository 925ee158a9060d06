"""Measures an op beside its peers: `topsc bench`, and all that the workloads' benchmark shares with it."""
