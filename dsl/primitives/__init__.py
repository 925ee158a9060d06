"""The rules of each primitive, side by side: its gradient, and what it does under batching and sharding."""
