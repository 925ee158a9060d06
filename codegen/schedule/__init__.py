"""Pieces to a schedule: which share a launch, and how their loops are dealt out to programs."""
