"""Reverse-mode differentiation of ONNX graphs. Importing the families fills the table of rules."""

from kpad.autodiff import (  # noqa: F401
    elementwise,
    movement,
    normalization,
    products,
    reductions,
    windows,
)
from kpad.autodiff.transform import grad

__all__ = ["grad"]
