"""Reads a model into one checked, simplified ONNX graph."""

from kpad.frontend.constants import constant_of, is_constant
from kpad.frontend.inputs import fix_shapes
from kpad.frontend.reader import external_files, read_model
from kpad.frontend.simplifier import simplify

__all__ = ["constant_of", "external_files", "fix_shapes", "is_constant", "read_model", "simplify"]
