"""Elementwise arithmetic and selection, with fewer ops."""

import math

import numpy as np
import onnx_ir as ir

from kpad.frontend.nodes import NARROW_FLOATS
from kpad.fusions.builder import Builder
from kpad.fusions.guards import (
    attribute,
    broadcasts_to,
    operand,
    producer,
    require,
    require_float32,
    require_private,
    require_same_shape,
    require_wide_float,
    scalar,
    small_constant,
)
from kpad.fusions.rule import Declined, Op, Replacement, Stage, fusion
from kpad.weights import Array

_BROADCASTING = (
    "Add|Sub|Mul|Div|Pow|Mod|Max|Min|And|Or|Xor|Equal|Less|LessOrEqual|Greater|GreaterOrEqual|Where"
)


# After rms_norm has had its turn: that multiplies a whole row by one reciprocal.
@fusion(
    Stage.FUSE,
    Op("Mul", Op("Div", "one", "a", name="inverse"), "b"),
    Op("Mul", Op("Reciprocal", "a", name="inverse"), "b"),
)
def div_mul(
    op: Builder, a: ir.Value, b: ir.Value, inverse: ir.Node, one: ir.Value | None = None
) -> Replacement:
    """(1 / a) * b becomes b / a."""
    require(one is None or (small_constant(one) == 1).all(), "the numerator is not 1")
    return _quotient(op, b, a, inverse)


@fusion(Stage.FOLD, Op("Mul", Op("Pow", "a", "exponent", name="inverse"), "b"))
def divide(
    op: Builder, a: ir.Value, b: ir.Value, exponent: ir.Value, inverse: ir.Node
) -> Replacement:
    """a⁻¹ * b becomes b / a."""
    require(scalar(exponent) == -1, "the exponent is not the constant -1")
    return _quotient(op, b, a, inverse)


def _quotient(op: Builder, b: ir.Value, a: ir.Value, inverse: ir.Node) -> ir.Value:
    require(a.dtype is not None and a.dtype.is_floating_point(), "an integer inverse truncates")
    require_private(inverse)
    require(b is not inverse.outputs[0], "the inverse is squared")
    if inverse.op_type != "Reciprocal" and not broadcasts_to(inverse.outputs[0], a):
        require(broadcasts_to(op.result, a, b), "the constant broadcasts the result larger")
    return op.Div(b, a)


@fusion(
    Stage.NORMALIZE,
    Op("Add", "a", Op("Neg", "b", name="negation")),
    Op("Add", "a", Op("Mul", "b", "factor", name="negation")),
)
def subtract(
    op: Builder, a: ir.Value, b: ir.Value, negation: ir.Node, factor: ir.Value | None = None
) -> Replacement:
    """a + -b becomes a - b."""
    if factor is not None:
        require(scalar(factor) == -1, "the factor is not the constant -1")
        require_same_shape(b, negation.outputs[0])
    require_private(negation)
    return op.Sub(a, b)


@fusion(Stage.NORMALIZE, Op("Sum", "a", "b"))
def binary_sum(op: Builder, a: ir.Value, b: ir.Value) -> Replacement:
    """A Sum of two or three inputs becomes the Adds that other rules look for."""
    require(len(op.root.inputs) <= 3, "there are more than three addends")
    is_rounded_again = len(op.root.inputs) == 3 and op.result.dtype in NARROW_FLOATS
    require(not is_rounded_again, "the partial sum would be rounded to a narrow float")
    total = op.Add(a, b)
    return total if len(op.root.inputs) == 2 else op.Add(total, operand(op.root, 2))


@fusion(Stage.NORMALIZE, Op("Where", Op("Not", "condition"), "a", "b"))
def not_where(op: Builder, condition: ir.Value, a: ir.Value, b: ir.Value) -> Replacement:
    """Where(condition, b, a). The Not stays for its other users."""
    return op.Where(condition, b, a)


@fusion(Stage.NORMALIZE, Op(_BROADCASTING))
def expand_elementwise(op: Builder) -> Replacement:
    """Drops an Expand that the op's own broadcasting makes needless."""
    operands = [value for value in op.root.inputs if value is not None]
    for index, value in enumerate(operands):
        if expand := producer(value, "Expand"):
            narrow = [*operands[:index], operand(expand, 0), *operands[index + 1 :]]
            if broadcasts_to(op.result, *narrow):
                return op.like(op.root, *narrow)
    raise Declined("no Expand is needless")


@fusion(
    Stage.FOLD,
    Op("Mul|Div", Op("Mul|Div", "x", "a", name="inner"), "b"),
    Op("Add|Sub", Op("Add|Sub", "x", "a", name="inner"), "b"),
    Op("Mul|Div", Op("Add|Sub", Op("Mul|Div", "x", "a", name="inner"), "c", name="shift"), "b"),
)
def constant_chain(
    op: Builder,
    x: ir.Value,
    a: ir.Value,
    b: ir.Value,
    inner: ir.Node,
    c: ir.Value | None = None,
    shift: ir.Node | None = None,
) -> Replacement:
    """A chain of products and sums with constants shrinks to one Mul and one Add."""
    require_wide_float(x)
    require_private(inner, shift)
    first, last = _operand_of(inner, a), _operand_of(op.root, b)
    if op.root.op_type in ("Add", "Sub"):
        _require_compact(first, last)
        # (x + 2²³) - 2²³ rounds x on purpose.
        cancels = (abs(first) > 1024) & (np.sign(first) != np.sign(last))
        require(not cancels.any(), "large constants cancel, which rounds x")
        return op.Add(x, op.constant(first + last, x))
    product = op.Mul(x, op.constant(_product(first, last), x))
    if shift is None or c is None:
        return product
    return op.Add(product, op.constant(_product(_operand_of(shift, c), last), x))


def _operand_of(node: ir.Node, constant: ir.Value) -> Array:
    """The constant as a factor or an addend."""
    data = small_constant(constant).astype(np.float64)
    require((abs(data) < 1e30).all(), "a constant is huge or not finite")
    if node.op_type == "Div":
        require((abs(data) > 1e-30).all(), "a divisor is tiny")
        return 1 / data
    return -data if node.op_type == "Sub" else data


def _require_compact(a: Array, b: Array) -> None:
    size = math.prod(np.broadcast_shapes(a.shape, b.shape))
    require(size <= max(a.size, b.size), "the constants broadcast to a larger one")


def _product(a: Array, b: Array) -> Array:
    _require_compact(a, b)
    product: Array = a * b
    in_range = (product == 0) | ((abs(product) > 1e-30) & (abs(product) < 1e30))
    require(in_range.all(), "the constants' product leaves the range of float32")
    return product


@fusion(Stage.FOLD, Op("Mul|Add", Op("RandomUniform|RandomUniformLike", name="random"), "constant"))
def random_uniform(op: Builder, random: ir.Node, constant: ir.Value) -> Replacement:
    """A positive scale or a shift moves into the bounds."""
    number, low, high = (
        scalar(constant),
        attribute(random, "low", 0.0),
        attribute(random, "high", 1.0),
    )
    if number is None:
        raise Declined("the operand is not a constant scalar")
    require_private(random)
    require_float32(op.result)
    require_same_shape(random.outputs[0], op.result)
    if op.root.op_type == "Mul":
        require(number > 0, "the scale is not positive")
        low, high = low * number, high * number
    else:
        low, high = low + number, high + number
    require(max(abs(low), abs(high)) < 1e30, "a bound leaves the range of float32")
    return op.like(random, *random.inputs, low=low, high=high)
