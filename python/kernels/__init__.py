"""Generates vector-dialect kernels for the tagged dispatch regions."""
