"""Reverse-mode differentiation of ONNX graphs. Importing the families fills the table of rules."""

from kpad.autodiff import elementwise, movement, normalization, products  # noqa: F401
from kpad.autodiff.transform import grad

__all__ = ["grad"]
