"""Graph-to-graph fusion rules."""

from kpad.fusions.driver import optimize

__all__ = ["optimize"]
