"""How a definition is written, and how it takes its node's place."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx_ir
from onnx_ir import Value

from kpad.frontend.facts import Op, Unsupported
from kpad.frontend.graphs import Names, is_used, replace_outputs

MICROSOFT = "com.microsoft"

# A number stands for a constant of the type of the node's first operand, and a list for int64s.
Operand: TypeAlias = Value | float | list[int] | None


class Definition:
    """`g.Add(a, b)` makes a node, and `g[i]` is an input of the node that is being defined.

    It notes what the definition looks at, so that nothing else can be ignored silently.
    """

    def __init__(self, op: Op, names: Names) -> None:
        self.op = op
        self.nodes: list[onnx_ir.Node] = []
        self._names = names
        self._seen: set[int | str] = set()

    def __getitem__(self, position: int) -> Value:
        self.op.fact(position)
        value = self.optional(position)
        assert value is not None
        return value

    def optional(self, position: int) -> Value | None:
        self._seen.add(position)
        return self.op.node.inputs[position] if self.op.has(position) else None

    def attr(self, name: str, default: Any = None) -> Any:
        self._seen.add(name)
        return self.op.attr(name, default)

    def required(self, name: str) -> Any:
        if (value := self.attr(name)) is None:
            raise self.op.error(f"its attribute '{name}' is missing")
        return value

    def require_defaults(self, **defaults: Any) -> None:
        for name, default in defaults.items():
            if self.attr(name, default) != default:
                raise Unsupported(f"its attribute '{name}' must be {default!r}")

    def size(self, position: int, axis: int) -> int:
        size = self.op.shape(position)[self.op.axis(axis, len(self.op.shape(position)))]
        if not isinstance(size, int):
            raise Unsupported(f"axis {axis} of its input {position} must have a static size")
        return size

    def __getattr__(self, op_type: str) -> Callable[..., Value]:
        return lambda *inputs, **attributes: self.node(op_type, inputs, attributes)[0]

    def node(
        self, op_type: str, inputs: Sequence[Operand], attributes: dict[str, Any], outputs: int = 1
    ) -> Sequence[Value]:
        values: list[Value | None] = []
        for item in inputs:
            if isinstance(item, list):
                item = self.constant(item, np.int64)
            elif isinstance(item, int | float):
                number = self.constant(item, np.int64 if isinstance(item, int) else np.float32)
                item = self.CastLike(number, next(v for v in inputs if isinstance(v, Value)))
            values.append(item)
        while values and values[-1] is None:
            values.pop()
        name = self._names.fresh(f"{self.op.node.name}/{op_type}")
        results = [Value(name=self._names.fresh(f"{name}:{i}")) for i in range(outputs)]
        given = {key: value for key, value in attributes.items() if value is not None}
        self.nodes.append(onnx_ir.node(op_type, values, given, outputs=results, name=name))
        return results

    def constant(self, data: Any, dtype: Any) -> Value:
        return self.Constant(value=onnx_ir.Tensor(np.array(data, dtype)))

    def plus(self, x: Value, addend: Value | None) -> Value:
        return x if addend is None else self.Add(x, addend)

    def length(self, x: Value, axis: int) -> Value:
        """The size of an axis, as a scalar."""
        return self.Gather(self.Shape(x), self.constant(axis, np.int64))

    def require_all_seen(self, outputs: Sequence[Value | None]) -> None:
        node = self.op.node
        for name in node.attributes:
            if name not in self._seen:
                raise Unsupported(f"its attribute '{name}' is not supported")
        for position in range(len(node.inputs)):
            if self.op.has(position) and position not in self._seen:
                raise Unsupported(f"its input {position} is not supported")
        for position, value in enumerate(node.outputs):
            if is_used(value) and (position >= len(outputs) or outputs[position] is None):
                raise Unsupported(f"its output {position} is not supported")


Define: TypeAlias = Callable[[Definition], Value | Sequence[Value | None]]
DEFINITIONS: dict[str, Define] = {}


def defines(*op_types: str, domain: str = MICROSOFT) -> Callable[[Define], Define]:
    def register(define: Define) -> Define:
        DEFINITIONS.update({f"{domain}.{name}".lstrip("."): define for name in op_types})
        return define

    return register


def apply_definition(op: Op, names: Names) -> None:
    """Replaces the node by new ones right after it, or raises and leaves the graph as it is."""
    g = Definition(op, names)
    try:
        results = DEFINITIONS[op.kind](g)
        outputs = [results] if isinstance(results, Value) else results
        g.require_all_seen(outputs)
    except Unsupported:
        for node in g.nodes:
            node.resize_inputs(0)
        raise
    op.node.append(g.nodes)
    replace_outputs(op.node, outputs)
