"""Constant tensors: inline in the IR, or named weights that live outside it."""

import hashlib
import re
from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import numpy as np
from iree.compiler import ir
from iree.compiler.dialects import arith

from kpad.ir.ops import element_type, is_tensor, producer, users
from kpad.symbolic import Dim, linearize
from kpad.weights import SCOPE, Array, Weights

_DTYPES: dict[str, Any] = {
    "bf16": ml_dtypes.bfloat16,
    **{f"f{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"i{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
}
_SMALL_TABLE = 64
# The bindings have no accessor for this attribute's key.
_WEIGHT = re.compile(rf'#flow\.parameter\.named<"{SCOPE}"::"([\w.]+)">')


def splat_of(value: ir.Value) -> ir.Attribute | None:
    """The one scalar that fills a constant tensor, or that a scalar constant is."""
    if fill := producer(value, "linalg.fill"):
        same_type = fill.operands[0].type == element_type(value)
        return splat_of(fill.operands[0]) if same_type else None
    constant = producer(value, "arith.constant")
    if constant is None:
        return None
    attribute = constant.attributes["value"]
    if isinstance(attribute, ir.DenseElementsAttr):
        return attribute.get_splat_value() if attribute.is_splat else None
    return None if is_tensor(value) else attribute


def inline_element(value: ir.Value, position: Sequence[Dim]) -> ir.Attribute | None:
    """An element of a small table of floats, if its position is known."""
    table = small_table(value)
    index = None if table is None else linearize(position, value.type.shape)
    if table is None or not isinstance(index, int) or not 0 <= index < len(table):
        return None
    return ir.FloatAttr.get(element_type(value), table[index])


def small_table(value: ir.Value) -> ir.Attribute | None:
    """The elements of an inline constant that a kernel may take into its code."""
    constant = producer(value, "arith.constant")
    table = constant.attributes["value"] if constant else None
    is_table = isinstance(table, ir.DenseFPElementsAttr) and len(table) <= _SMALL_TABLE
    return table if is_table and any(u.name == "tensor.extract" for u in users(value)) else None


def weight_key(value: ir.Value) -> str | None:
    constant = producer(value, "flow.tensor.constant")
    named = constant and _WEIGHT.match(str(constant.attributes["value"]))
    return named[1] if named else None


def constant_loader(value: ir.Value, weights: Weights) -> Callable[[], Array] | None:
    """A function that gives the elements of a constant tensor, if they can be had."""
    dtype = _DTYPES.get(str(element_type(value)))
    if dtype is None or not is_tensor(value):
        return None
    shape = value.type.shape
    if (key := weight_key(value)) and key in weights:
        return lambda: np.asarray(weights[key]).view(dtype).reshape(shape)
    constant = producer(value, "arith.constant")
    attribute = constant.attributes["value"] if constant else None
    if not isinstance(attribute, ir.DenseElementsAttr):
        return None
    if attribute.is_splat or dtype is ml_dtypes.bfloat16:
        scalars = [attribute.get_splat_value().value] if attribute.is_splat else _floats(attribute)
        array = np.resize(np.array(scalars).astype(dtype), shape)
    else:
        array = np.array(attribute).view(dtype).reshape(shape)
    return lambda: array


def derive_constant(
    source: ir.Value,
    transform: Callable[[Array], Array],
    label: str,
    result_type: ir.Type,
    weights: Weights,
) -> ir.Value:
    """A constant computed from another. A weight derived twice under one label is stored once."""
    load = constant_loader(source, weights)
    assert load is not None
    if key := weight_key(source):
        digest = hashlib.sha256(f"{key} {source.type} {label}".encode()).hexdigest()[:16]
        derived = weights.add(lambda: transform(load()), f"{key.partition('.')[0]}.{digest}")
        return create_weight(derived, result_type)
    return create_inline(transform(load()), result_type)


def create_weight(key: str, tensor_type: ir.Type) -> ir.Value:
    named = ir.Attribute.parse(f'#flow.parameter.named<"{SCOPE}"::"{key}"> : {tensor_type}')
    return ir.Operation.create("flow.tensor.constant", [tensor_type], [], {"value": named}).result


def create_inline(array: Array, tensor_type: ir.Type) -> ir.Value:
    raw = np.ascontiguousarray(array).view(f"int{8 * array.itemsize}")
    return arith.constant(tensor_type, ir.DenseElementsAttr.get(raw, type=tensor_type))


def _floats(attribute: ir.Attribute) -> list[float]:
    """NumPy's buffer protocol has no bf16."""
    return [attribute[index] for index in range(len(attribute))]
