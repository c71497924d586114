"""Turns an ONNX graph, or a .mlir file, into linalg on tensors."""

from kpad.lowering.graph import Lowered, lower
from kpad.lowering.mlir import lower_mlir, read_mlir

__all__ = ["Lowered", "lower", "lower_mlir", "read_mlir"]
