"""What a gradient rule is given."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from onnx_ir import Value

from kpad.frontend.facts import Op, Shape, Unsupported, fact_of
from kpad.frontend.graphs import Names
from kpad.frontend.nodes import Nodes


class Backward(Nodes):
    """`g[i]` is the node's input, `g.y` its first result, and `g.dy` the gradient of that."""

    def __init__(self, op: Op, names: Names, incoming: Sequence[Value | None]) -> None:
        super().__init__(names, f"{op.node.name}/grad")
        self.op, self.y, self.attr = op, op.node.outputs[0], op.attr
        self._incoming = incoming

    def __getitem__(self, position: int) -> Value:
        self.op.fact(position)
        value = self.op.node.inputs[position]
        assert value is not None
        return value

    @property
    def dy(self) -> Value:
        if any(self._incoming[1:]):
            raise Unsupported("only its first output can be differentiated")
        return self.incoming(0)

    def incoming(self, output: int) -> Value:
        return self._incoming[output] or self.filled(0.0, self.op.node.outputs[output])

    @property
    def result_shape(self) -> Shape:
        shape = fact_of(self.y).shape
        if shape is None:
            raise Unsupported("the rank of its result is not known")
        return shape

    def filled(self, number: float, like: Value) -> Value:
        return self.Expand(self.CastLike(self.Constant(value_float=number), like), self.Shape(like))

    def shaped(self, x: Value, like: Value) -> Value:
        return self.Reshape(x, self.Shape(like), allowzero=1)

    def sum(self, x: Value, axes: Sequence[int]) -> Value:
        """Keeps the axes."""
        return self.ReduceSum(x, list(axes)) if axes else x

    def where(self, condition: Value, x: Value) -> Value:
        """Zero elsewhere, even where `x` is not finite."""
        return self.Where(condition, x, self.CastLike(self.Constant(value_float=0.0), x))

    def unbroadcast(self, x: Value, position: int, full: Shape | None = None) -> Value:
        """Sums `x`, of the result's shape, down to the shape of an input.

        If a dynamic size turns out to have been stretched, the call fails at the Reshape.
        """
        full, shape = self.result_shape if full is None else full, self.op.shape(position)
        padded = (1,) * (len(full) - len(shape)) + shape
        axes = [axis for axis, size in enumerate(padded) if size == 1 and full[axis] != 1]
        return self.shaped(self.sum(x, axes), self[position])


# From a node and the position of an input to the gradient of that input, or None for zero.
Gradient: TypeAlias = Callable[[Backward, int], Value | None]
GRADIENTS: dict[str, Gradient] = {}


def differentiates(*kinds: str) -> Callable[[Gradient], Gradient]:
    def register(rule: Gradient) -> Gradient:
        GRADIENTS.update(dict.fromkeys(kinds, rule))
        return rule

    return register


def require_first(position: int) -> None:
    if position:
        raise Unsupported(f"there is no rule for its input {position}")
