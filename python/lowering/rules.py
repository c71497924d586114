"""The table of direct lowerings, and the node as a lowering sees it."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import onnx_ir

from kpad.frontend.facts import Op, Shape, Unsupported, fact_of
from kpad.frontend.simplifier import is_used
from kpad.lowering.builder import Builder
from kpad.lowering.tensors import Tensor, filled


class Call(Op):
    """`call[i]` is input i, lowered."""

    def __init__(
        self,
        node: onnx_ir.Node,
        counter: Iterator[int],
        lowered: Callable[[onnx_ir.Value], Tensor],
    ) -> None:
        super().__init__(node, counter)
        self._lowered = lowered

    def __getitem__(self, position: int) -> Tensor:
        self.fact(position)
        value = self.node.inputs[position]
        assert value is not None
        return self._lowered(value)

    def optional(self, position: int, default: float, dtype: onnx_ir.DataType) -> Tensor:
        return self[position] if self.has(position) else filled(default, dtype)

    @property
    def inputs(self) -> list[Tensor]:
        return [self[position] for position in range(len(self.facts))]

    @property
    def result_shape(self) -> Shape:
        shape = fact_of(self.node.outputs[0]).shape
        if shape is None:
            raise Unsupported("the rank of its result is not known at compile time")
        return shape

    @property
    def result_type(self) -> onnx_ir.DataType:
        dtype = fact_of(self.node.outputs[0]).dtype
        if dtype is None:
            raise Unsupported("the type of its result is not known")
        return dtype

    def wants(self, output: int) -> bool:
        return output < len(self.node.outputs) and is_used(self.node.outputs[output])


Rule: TypeAlias = Callable[[Builder, Call], Tensor | Sequence[Tensor]]
RULES: dict[str, Rule] = {}


def lowers(*kinds: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(kinds, rule))
        return rule

    return register
