"""Checking and timing a model against other engines, and profiling it."""
