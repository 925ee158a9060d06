"""Finds out what each node of Dynamo's graph does."""
