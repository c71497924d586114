"""Turns an ONNX graph, or a .mlir file, into linalg on tensors."""

from kpad.lowering.graph import Lowered, lower
from kpad.lowering.mlir import lower_mlir, read_mlir
from kpad.lowering.refusals import UnsupportedNodes

__all__ = ["Lowered", "UnsupportedNodes", "lower", "lower_mlir", "read_mlir"]
