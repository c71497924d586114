"""How a definition is written, and how it takes its node's place."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from onnx_ir import Value

from kpad.frontend.facts import Op, Unsupported
from kpad.frontend.graphs import Names, is_used, replace_outputs
from kpad.frontend.nodes import Nodes

MICROSOFT = "com.microsoft"


class Definition(Nodes):
    """`g[i]` is an input of the node that is being defined.

    It notes what the definition looks at, so that nothing else can be ignored silently.
    """

    def __init__(self, op: Op, names: Names) -> None:
        super().__init__(names, op.node.name)
        self.op = op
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
