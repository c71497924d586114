"""The `kpad` and `kpad-opt` commands."""
