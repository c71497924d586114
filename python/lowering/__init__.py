"""Turns an ONNX graph, or a .mlir file, into linalg on tensors."""

from kpad.lowering.graph import Lowered, lower
from kpad.lowering.mlir import read_mlir

__all__ = ["Lowered", "lower", "read_mlir"]
