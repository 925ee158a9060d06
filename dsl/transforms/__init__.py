"""Graph to graph: gradients, what is saved for them, batching and sharding."""
