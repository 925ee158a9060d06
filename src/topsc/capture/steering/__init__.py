"""Steers Dynamo: where graphs start and end, and which branches it traces."""
