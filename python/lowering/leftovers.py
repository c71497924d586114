"""Ops with neither a direct lowering nor a definition in other ops."""

import onnx_ir

from kpad.frontend.facts import Unsupported
from kpad.lowering.builder import Builder
from kpad.lowering.rules import Call
from kpad.lowering.tensors import Tensor


class Leftovers:
    def __init__(self, model: onnx_ir.Model) -> None:
        self._model = model

    def check_kind(self, node: onnx_ir.Node) -> None:
        raise Unsupported("kpad has no lowering for this op")

    def add(self, b: Builder, op: Call) -> list[Tensor]:
        raise Unsupported("kpad has no lowering for this op")

    def resolve(self) -> dict[onnx_ir.Node, str]:
        return {}
