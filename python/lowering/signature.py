"""What the runtime needs to know about a graph's inputs and outputs."""

from collections.abc import Sequence

import onnx_ir

from kpad.frontend.facts import Op, fact_of
from kpad.frontend.graphs import kind_of
from kpad.program import Signature, TensorSpec, input_dim_name
from kpad.symbolic import Dim
from kpad.weights import Weights

ENTRY = "main"
KEEP_ELEMENTS = (
    "Cast",
    "Expand",
    "Flatten",
    "Identity",
    "Reshape",
    "Squeeze",
    "Transpose",
    "Unsqueeze",
)


def signature_of(graph: onnx_ir.Graph, weights: Weights) -> Signature:
    """Adds the inputs' defaults to `weights`."""
    names: dict[Dim, str] = {}
    for position, value in enumerate(graph.inputs):
        dims = zip(fact_of(value).shape or (), value.shape or (), strict=True)
        for axis, (dim, declared) in enumerate(dims):
            if not isinstance(dim, int) and str(declared) != input_dim_name(position, axis):
                names[dim] = str(declared)
    limits = _index_limits(graph)

    def spec(
        value: onnx_ir.Value, default: str | None = None, limit: int | None = None
    ) -> TensorSpec:
        fact = fact_of(value)
        assert fact.dtype is not None and fact.shape is not None
        shape = tuple(dim if isinstance(dim, int) else names.get(dim) for dim in fact.shape)
        return TensorSpec(value.name or "", fact.dtype.numpy().name, shape, default, limit)

    inputs = []
    for position, value in enumerate(graph.inputs):
        data = value.const_value
        default = None if data is None else weights.add(data.numpy, f"default{position}")
        inputs.append(spec(value, default, limits.get(value)))
    return Signature(ENTRY, tuple(inputs), tuple(map(spec, graph.outputs)))


def _index_limits(graph: onnx_ir.Graph) -> dict[onnx_ir.Value, int]:
    """For each value whose elements all index some static axis, the shortest such axis."""
    limits: dict[onnx_ir.Value, int] = {}
    for op in map(Op, graph):
        if op.kind in ("Gather", "GatherElements") and (indices := op.node.inputs[1]):
            size, source = op.shape()[op.attr("axis", 0)], source_of(indices)
            if isinstance(size, int):
                limits[source] = min(size, limits.get(source, size))
    return limits


def source_of(indices: onnx_ir.Value, through: Sequence[str] = KEEP_ELEMENTS) -> onnx_ir.Value:
    """The earliest value of integers that these kinds of op turn into `indices`."""
    while (node := indices.producer()) and kind_of(node) in through:
        source = node.inputs[0]
        if source is None or not _is_integer(source):
            break
        indices = source
    return indices


def _is_integer(value: onnx_ir.Value) -> bool:
    return value.dtype is not None and value.dtype.is_integer()
