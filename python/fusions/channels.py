"""Constant scales and shifts per channel, which fold into the weights next to them."""

import numpy as np
import onnx_ir as ir

from kpad.fusions.guards import (
    attribute,
    dims,
    operand,
    rank,
    require,
    small_constant,
    static,
)
from kpad.weights import Array


def per_channel(constant: ir.Value, data: ir.Value, axis: int = 1) -> Array:
    """The constant's value for each index along an axis of `data`, if it varies along no other."""
    [channels] = static([dims(data)[axis]])
    sizes = list((1,) * (rank(data) - rank(constant)) + dims(constant))
    fits = len(sizes) == rank(data) and sizes.pop(axis) in (1, channels) and set(sizes) <= {1}
    require(fits, f"{constant.name} is not one value per channel")
    return np.broadcast_to(small_constant(constant).astype(np.float64).ravel(), channels)


def channel_factor(node: ir.Node, constant: ir.Value, data: ir.Value) -> Array:
    """What a Mul or Div multiplies each channel of `data` by."""
    values = per_channel(constant, data)
    with np.errstate(all="ignore"):
        return _moderate(1 / values if node.op_type == "Div" else values)


def batch_norm_line(node: ir.Node) -> tuple[Array, Array]:
    """(factor, offset) such that a BatchNormalization computes factor * x + offset."""
    require(not attribute(node, "training_mode"), "the batch norm is in training mode")
    scale, shift, mean, variance = (
        small_constant(operand(node, index)).astype(np.float64) for index in range(1, 5)
    )
    with np.errstate(all="ignore"):
        factor = _moderate(scale / np.sqrt(variance + attribute(node, "epsilon", 1e-5)))
    return factor, shift - mean * factor


def as_setting(values: Array) -> bytes:
    """Factors in the hashable form that `Builder.weight` passes on to `scaled`."""
    return values.astype(np.float64).tobytes()


def scaled(weight: Array, factors: bytes, view: tuple[int, ...], spread: tuple[int, ...]) -> Array:
    """The weight in the shape `view`, times the factors in the shape `spread`."""
    by = np.frombuffer(factors).astype(weight.dtype).reshape(spread)
    return np.asarray(weight.reshape(view) * by)


def _moderate(factors: Array) -> Array:
    require((abs(factors) < 1e18).all(), "a factor is not finite, or could overflow a weight")
    return factors
