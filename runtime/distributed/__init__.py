"""Ops on DTensors. It is imported when the first one is met."""
