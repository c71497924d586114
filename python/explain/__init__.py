"""What the compiler did with a model: padding, fusions, dispatches and memory."""

from kpad.explain.explanation import Explanation, explain

__all__ = ["Explanation", "explain"]
