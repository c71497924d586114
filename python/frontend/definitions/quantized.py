"""The integer ops that ONNX Runtime's quantizer and optimizer write."""

import numpy as np
from onnx_ir import DataType, Value

from kpad.frontend.definitions.attention import attention_of_projection
from kpad.frontend.definitions.builder import Definition, defines
from kpad.frontend.definitions.contrib import embed_and_normalize
from kpad.frontend.facts import Unsupported


def _scaled(g: Definition, total: Value, scale: Value) -> Value:
    return g.Mul(g.CastLike(total, scale), scale)


def _dequantized(g: Definition, first: int) -> Value:
    return g.DequantizeLinear(g[first], g[first + 1], g.optional(first + 2))


def _quantized(g: Definition, x: Value, scale: int, like: int = 0) -> Value:
    zero = g.optional(scale + 1) or g.CastLike(g.Constant(value_int=0), g[like])
    return g.QuantizeLinear(x, g[scale], zero)


@defines("QuantizeLinear", "DequantizeLinear")
def _conversion(g: Definition) -> Value:
    return g.node(g.op.node.op_type, [g[0], g[1], g.optional(2)], {"axis": g.attr("axis")})[0]


@defines("DynamicQuantizeMatMul")
def _dynamic_quantize_matmul(g: Definition) -> Value:
    x, scale, zero = g.node("DynamicQuantizeLinear", [g[0]], {}, 3)
    total = g.MatMulInteger(x, g[1], zero, g.optional(3))
    return g.plus(_scaled(g, total, g.Mul(scale, g[2])), g.optional(4))


@defines("MatMulIntegerToFloat")
def _matmul_integer_to_float(g: Definition) -> Value:
    total = g.MatMulInteger(g[0], g[1], g.optional(4), g.optional(5))
    return g.plus(_scaled(g, total, g.Mul(g[2], g[3])), g.optional(6))


@defines("QGemm")
def _quantized_gemm(g: Definition) -> Value:
    a, b = (
        g.Transpose(g[i]) if g.attr(f"trans{side}", 0) else g[i] for i, side in ((0, "A"), (3, "B"))
    )
    total = g.plus(g.MatMulInteger(a, b, g.optional(2), g.optional(5)), g.optional(6))
    result = _scaled(g, total, g.Mul(g.Mul(g[1], g[4]), g.attr("alpha", 1.0)))
    return result if g.optional(7) is None else _quantized(g, result, 7)


@defines("QAttention")
def _quantized_attention(g: Definition) -> list[Value]:
    total = g.MatMulInteger(g[0], g[1], g.optional(6), g.optional(7))
    projected = g.Add(_scaled(g, total, g.Mul(g[3], g[4])), g[2])
    return attention_of_projection(g, projected, mask=5, past=8, bias=None)


@defines("QLinearAdd", "QLinearMul")
def _binary(g: Definition) -> Value:
    kind = g.op.node.op_type.removeprefix("QLinear")
    return _quantized(g, g.node(kind, [_dequantized(g, 0), _dequantized(g, 3)], {})[0], 6)


_UNARY = {
    "QLinearAveragePool": (
        "auto_pad",
        "ceil_mode",
        "count_include_pad",
        "kernel_shape",
        "pads",
        "strides",
    ),
    "QLinearGlobalAveragePool": (),
    "QLinearLeakyRelu": ("alpha",),
    "QLinearSigmoid": (),
}


@defines(*_UNARY)
def _unary(g: Definition) -> Value:
    g.require_defaults(channels_last=0)
    name = g.op.node.op_type
    settings = {key: g.attr(key) for key in _UNARY[name]}
    return _quantized(g, g.node(name.removeprefix("QLinear"), [_dequantized(g, 0)], settings)[0], 3)


@defines("QLinearWhere")
def _where(g: Definition) -> Value:
    return _quantized(g, g.Where(g[0], _dequantized(g, 1), _dequantized(g, 4)), 7, like=1)


@defines("QLinearSoftmax")
def _softmax(g: Definition) -> Value:
    x, axis = _dequantized(g, 0), g.attr("axis", -1)
    if g.required("opset") >= 13:
        return _quantized(g, g.Softmax(x, axis=axis), 3)
    return _quantized(g, g.Reshape(g.Softmax(g.Flatten(x, axis=axis)), g.Shape(x)), 3)


@defines("QEmbedLayerNormalization")
def _embed_layer_norm(g: Definition) -> list[Value]:
    return embed_and_normalize(g, None, lambda i, x: g.DequantizeLinear(x, g[i + 6], g[i + 11]))


@defines("GatherBlockQuantized")
def _gather_blocks(g: Definition) -> Value:
    """Only the rows that are picked are dequantized."""
    rank, bits, block = len(g.op.shape()), g.attr("bits", 4), g.attr("block_size", 128)
    axes = g.op.axes([g.attr("gather_axis", 0), g.attr("quantize_axis", 1)])
    if axes != [0, 1] or rank != 2 or g.size(2, 0) != g.size(0, 0):
        raise Unsupported("it must pick rows of a matrix whose blocks lie along its rows")
    dtype = g.op.fact(0).dtype
    if dtype is None or not dtype.is_integer() or bits not in (2, 4, 8) or block < 1:
        raise Unsupported("its codes must be integers of 2, 4 or 8 bits, in blocks")
    is_packed = dtype == DataType.UINT8
    shifts = np.arange(0, 8, bits) if is_packed else [0]
    columns = np.arange(g.size(0, 1) * len(shifts))

    def codes(position: int) -> Value:
        if not is_packed:
            return g.CastLike(g.Gather(g.Cast(g[position], to=DataType.INT8), g[1]), g[2])
        packed = g.Unsqueeze(g.Gather(g[position], g[1]), [-1])
        moved = g.BitShift(packed, g.constant(shifts, np.uint8), direction="RIGHT")
        shape = g.Concat(g.Shape(g[1]), [g.size(position, 1) * len(shifts)], axis=0)
        return g.CastLike(g.Reshape(g.BitwiseAnd(moved, 2**bits - 1), shape), g[2])

    def per_column(x: Value) -> Value:
        return g.Gather(x, g.constant(columns // block, np.int64), axis=-1)

    zero = per_column(codes(3)) if g.optional(3) is not None else is_packed << (bits - 1)
    return g.Mul(g.Sub(codes(0), zero), per_column(g.Gather(g[2], g[1])))


@defines("QLinearConcat")
def _concat(g: Definition) -> Value:
    parts = [_dequantized(g, first) for first in range(2, len(g.op.facts), 3)]
    return _quantized(g, g.Concat(*parts, axis=g.required("axis")), 0, like=2)
