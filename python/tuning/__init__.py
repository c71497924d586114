"""Searches for faster schedules of a model's kernels. See docs/tuning.md."""
