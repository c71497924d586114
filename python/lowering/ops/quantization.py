"""Quantized ops. Zero points are subtracted before a contraction, so that padding adds zeros."""

from dataclasses import replace

import numpy as np
from onnx_ir import DataType

from kpad.frontend.geometry import windows
from kpad.lowering import formulas as f
from kpad.lowering.builder import Builder
from kpad.lowering.ops.convolution import add_bias, convolve
from kpad.lowering.ops.matmul import matmul
from kpad.lowering.rules import Call, lowers
from kpad.lowering.scalars import F32, I32, Scalar, extremes
from kpad.lowering.tensors import Tensor, Weight
from kpad.lowering.views import along, reshape


def _quantize(x: Scalar, zero: Scalar) -> Scalar:
    shifted = f.round_even(x.is_nan().select(-np.inf, x)) + zero.to(x.dtype)
    return shifted.clamp(*extremes(zero.dtype))


def _spread(b: Builder, op: Call, parameter: Tensor) -> Tensor:
    """A scale or a zero point, made to broadcast against the data."""
    x, block = op[0], op.attr("block_size", 0)
    if all(size == 1 for size in parameter.shape):
        return reshape(b, parameter, ())
    axis = op.axis(op.attr("axis", 1))
    if not block:
        return along(b, parameter, axis, x.rank)
    for other, (have, size) in enumerate(zip(parameter.shape, x.shape, strict=True)):
        want = (size + block - 1) // block if other == axis else size
        b.sizes.require_equal(have, want, "it needs one scale per block")
    return b.generate(
        x.shape,
        parameter.dtype,
        lambda at: b.read(parameter, [*at[:axis], at[axis] / block, *at[axis + 1 :]]),
    )


@lowers("QuantizeLinear")
def _quantize_linear(b: Builder, op: Call) -> Tensor:
    scale, zero = _spread(b, op, op[1]), _spread(b, op, op.optional(2, 0, op.result_type))

    def body(x: Scalar, step: Scalar, offset: Scalar) -> Scalar:
        return _quantize((x.to(F32) / step.to(F32)).to(scale.dtype).to(F32), offset)

    return b.map(body, op[0], scale, zero, dtype=op.result_type)


@lowers("DequantizeLinear")
def _dequantize_linear(b: Builder, op: Call) -> Tensor:
    scale, zero = _spread(b, op, op[1]), _spread(b, op, op.optional(2, 0, op[0].dtype))

    def body(x: Scalar, step: Scalar, offset: Scalar) -> Scalar:
        return (x.to(I32) - offset.to(I32)).to(F32) * step.to(F32)

    return b.map(body, op[0], scale, zero, dtype=op.result_type)


def _centered(b: Builder, op: Call, data: int, zero: int, trailing: int) -> Tensor:
    """An 8-bit operand less its zero point, which if a vector has `trailing` axes after it."""
    x = op[data]
    if not op.has(zero) or (op.fact(zero).tensor is not None and not op.array(zero).any()):
        return x
    offset = op[zero]
    if offset.rank == 1:
        offset = (
            along(b, offset, 0, trailing + 1) if offset.shape != (1,) else reshape(b, offset, ())
        )
    if x.weight is not None and op.fact(zero).tensor is not None:
        b.check_broadcast(offset.shape, x.shape)
        points = op.array(zero).reshape([size for size in offset.shape if isinstance(size, int)])
        step = (op.node.inputs[zero], offset.shape)
        weight: Weight = x.weight.then(step, lambda array: array.astype(np.int16) - points)
        return replace(x, dtype=DataType.INT16, weight=weight)
    narrow = DataType.INT16
    return b.map(lambda e, point: e.to(narrow) - point.to(narrow), x, offset, dtype=narrow)


@lowers("MatMulInteger")
def _matmul_integer(b: Builder, op: Call) -> Tensor:
    return matmul(b, op, _centered(b, op, 0, 2, 1), _centered(b, op, 1, 3, 0), I32)


@lowers("ConvInteger")
def _conv_integer(b: Builder, op: Call) -> Tensor:
    x, filters = _centered(b, op, 0, 2, 0), _centered(b, op, 1, 3, op[1].rank - 1)
    return convolve(b, op, x, filters, windows(op), I32)


def _requantize(b: Builder, op: Call, total: Tensor, left: Tensor, right: Tensor) -> Tensor:
    def body(sum_: Scalar, a: Scalar, w: Scalar, scale: Scalar, zero: Scalar) -> Scalar:
        return _quantize(sum_.to(F32) * (a * w / scale), zero)

    scale, zero = reshape(b, op[6], ()), reshape(b, op[7], ())
    return b.map(body, total, left, right, scale, zero, dtype=op.result_type)


@lowers("QLinearMatMul")
def _qlinear_matmul(b: Builder, op: Call) -> Tensor:
    total = matmul(b, op, _centered(b, op, 0, 2, 1), _centered(b, op, 3, 5, 0), I32)
    per_row = along(b, op[1], 0, min(total.rank, 2)) if op[1].rank == 1 else op[1]
    return _requantize(b, op, total, per_row, op[4])


@lowers("QLinearConv")
def _qlinear_conv(b: Builder, op: Call) -> Tensor:
    x, filters = _centered(b, op, 0, 2, 0), _centered(b, op, 3, 5, op[3].rank - 1)
    total = convolve(b, op, x, filters, windows(op), I32)
    total = add_bias(b, total, op[8], I32) if op.has(8) else total
    return _requantize(b, op, total, reshape(b, op[1], ()), along(b, op[4], 1, total.rank))
