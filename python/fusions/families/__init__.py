"""The rules, one family to a file."""
