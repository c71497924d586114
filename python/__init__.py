"""kpad: a compiler for neural networks."""

from kpad.errors import Error

__all__ = ["Error"]
