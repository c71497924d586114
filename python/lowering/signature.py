"""What the runtime needs to know about a graph's inputs and outputs."""

import onnx_ir

from kpad.frontend.facts import fact_of
from kpad.program import Signature, TensorSpec, input_dim_name
from kpad.symbolic import Dim
from kpad.weights import Weights

ENTRY = "main"
_KEEP_ELEMENTS = ("Expand", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")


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
    for node in reversed(graph):
        if node.domain or not node.inputs or node.inputs[0] is None:
            continue
        data, limit = node.inputs[0], None
        indices: onnx_ir.Value | None = data
        if node.op_type in ("Gather", "GatherElements"):
            shape, indices = fact_of(data).shape, node.inputs[1]
            limit = shape[node.attributes.get_int("axis", 0)] if shape else None
        elif node.op_type in _KEEP_ELEMENTS or (node.op_type == "Cast" and _is_integer(data)):
            limit = limits.get(node.outputs[0]) if _is_integer(node.outputs[0]) else None
        if isinstance(limit, int) and indices is not None:
            limits[indices] = min(limit, limits.get(indices, limit))
    return limits


def _is_integer(value: onnx_ir.Value) -> bool:
    return value.dtype is not None and value.dtype.is_integer()
