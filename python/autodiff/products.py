"""Gradients of matmuls, convolutions and pools. Each is again a matmul or a convolution."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from onnx_ir import Value

from kpad.autodiff.backward import Backward, differentiates
from kpad.frontend.facts import Unsupported
from kpad.frontend.geometry import Window, broadcast_shapes, windows
from kpad.symbolic import Dim


def _transposed(g: Backward, x: Value, rank: int) -> Value:
    return g.Transpose(x, perm=[*range(rank - 2), rank - 1, rank - 2])


def _rows(g: Backward, x: Value) -> Value:
    return g.Flatten(x, axis=-1)


@differentiates("MatMul")
def _matmul(g: Backward, position: int) -> Value:
    (a, b), dy, shapes = (g[0], g[1]), g.dy, [g.op.shape(0), g.op.shape(1)]
    if len(shapes[1]) == 1:
        b, dy, shapes[1] = g.Unsqueeze(b, [1]), g.Unsqueeze(dy, [-1]), (*shapes[1], 1)
    if len(shapes[0]) == 1:
        a, dy, shapes[0] = g.Unsqueeze(a, [0]), g.Unsqueeze(dy, [-2]), (1, *shapes[0])
    if position == 0:
        product = g.MatMul(dy, _transposed(g, b, len(shapes[1])))
    elif len(shapes[1]) == 2:  # one long sum, with no matrix for each batch entry
        return g.shaped(g.MatMul(_transposed(g, _rows(g, a), 2), _rows(g, dy)), g[1])
    else:
        product = g.MatMul(_transposed(g, a, len(shapes[0])), dy)
    batch = broadcast_shapes(g.op, [shape[:-2] for shape in shapes])
    own = g.op.shape(position)
    if len(own) == 1:
        return g.shaped(g.sum(product, range(len(batch))), g[position])
    return g.unbroadcast(product, position, (*batch, *own[-2:]))


@differentiates("Gemm")
def _gemm(g: Backward, position: int) -> Value:
    flip_a, flip_b, alpha = g.attr("transA", 0), g.attr("transB", 0), g.attr("alpha", 1.0)
    if len(g.op.shape()) != 2:
        raise Unsupported("there is a rule only for matrices")
    if position == 2:
        return g.Mul(g.unbroadcast(g.dy, 2), g.attr("beta", 1.0))
    if position == 0 and flip_a:
        return g.Gemm(g[1], g.dy, transA=flip_b, transB=1, alpha=alpha)
    if position == 0:
        return g.Gemm(g.dy, g[1], transB=1 - flip_b, alpha=alpha)
    if flip_b:
        return g.Gemm(g.dy, g[0], transA=1, transB=flip_a, alpha=alpha)
    return g.Gemm(g[0], g.dy, transA=1 - flip_a, alpha=alpha)


def _static(dims: Sequence[Dim]) -> list[int]:
    if not all(isinstance(dim, int) for dim in dims):
        raise Unsupported("only its batch size may be dynamic")
    return [dim for dim in dims if isinstance(dim, int)]


def _settings(spatial: Sequence[Window]) -> dict[str, Any]:
    return {
        "strides": [window.stride for window in spatial],
        "dilations": [window.dilation for window in spatial],
        "pads": _static([*(w.before for w in spatial), *(w.after for w in spatial)]),
    }


def _spread(g: Backward, dy: Value, filters: Value, groups: int) -> Value:
    """Gives each input element the gradients of the windows that read it."""
    spatial = windows(g.op)
    unread = [
        size + w.before + w.after - (w.count - 1) * w.stride - w.extent
        for size, w in zip(g.op.shape()[2:], spatial, strict=True)
    ]
    settings = _settings(spatial)
    return g.ConvTranspose(dy, filters, group=groups, output_padding=_static(unread), **settings)


def _filter_gradient(g: Backward, image: Value, result: Value, counts: Sequence[Dim]) -> Value:
    """Of a convolution from `image` to `result`, which has `counts` positions."""
    spatial, groups, sizes = windows(g.op), g.attr("group", 1), _static(counts)
    filters, depth, *taps = _static(g.op.shape(1))
    axes, settings = list(range(2, 2 + len(spatial))), _settings(spatial)
    padded, strides = g.Pad(image, settings["pads"], None, axes), settings["strides"]
    # With the channels last, a window's elements lie side by side, as the matmul wants them.
    padded, result = (g.Transpose(x, perm=[0, *axes, 1]) for x in (padded, result))
    columns = []
    for tap in itertools.product(*map(range, taps)):
        starts = [index * window.dilation for index, window in zip(tap, spatial, strict=True)]
        ends = [a + (n - 1) * step + 1 for a, n, step in zip(starts, sizes, strides, strict=True)]
        column = g.Slice(padded, starts, ends, [axis - 1 for axis in axes], strides)
        columns.append(g.Reshape(column, [-1, groups, depth]))
    left = g.Transpose(g.Reshape(result, [-1, groups, filters // groups]), perm=[1, 2, 0])
    product = g.MatMul(left, g.Transpose(g.Concat(*columns, axis=2), perm=[1, 0, 2]))
    by_tap = g.Reshape(product, [filters, math.prod(taps), depth])
    return g.shaped(g.Transpose(by_tap, perm=[0, 2, 1]), g[1])


@differentiates("Conv", "ConvTranspose")
def _convolution(g: Backward, position: int) -> Value:
    groups, spatial = g.attr("group", 1), windows(g.op)
    if position == 2:
        return g.ReduceSum(g.dy, [0, *range(2, 2 + len(spatial))], keepdims=0)
    if g.op.kind == "Conv":
        if position == 0:
            return _spread(g, g.dy, g[1], groups)
        return _filter_gradient(g, g[0], g.dy, g.result_shape[2:])
    sizes = _static(g.op.shape()[2:])
    if position == 1:
        return _filter_gradient(g, g.dy, g[0], sizes)
    if min(_settings(spatial)["pads"]) < 0:
        raise Unsupported("its output_shape is larger than its windows reach")
    result = g.Conv(g.dy, g[1], group=groups, **_settings(spatial))
    return g.Slice(result, [0] * len(sizes), sizes, list(range(2, 2 + len(sizes))))


@differentiates("MaxPool")
def _max_pool(g: Backward, position: int) -> Value:
    settings = {**g.op.node.attributes, "storage_order": 0}
    _, winners = g.node("MaxPool", [g[0]], settings, 2)
    zeros, places, parts = (g.Reshape(x, [-1]) for x in (g.filled(0.0, g[0]), winners, g.dy))
    return g.shaped(g.ScatterElements(zeros, places, parts, reduction="add"), g[0])


@differentiates("AveragePool")
def _average_pool(g: Backward, position: int) -> Value:
    if g.attr("ceil_mode", 0):
        raise Unsupported("there is no rule for ceil_mode")
    [channels], taps = _static(g.op.shape()[1:2]), list(g.attr("kernel_shape"))
    share = g.CastLike(g.Constant(value_float=1 / math.prod(taps)), g[0])
    dy = g.dy
    if not g.attr("count_include_pad", 0):
        ones = g.Expand(
            g.CastLike(g.Constant(value_float=1.0), dy), [1, 1, *_static(g.op.shape()[2:])]
        )
        dy = g.Div(dy, g.AveragePool(ones, **{**g.op.node.attributes, "count_include_pad": 1}))
    return _spread(g, dy, g.Expand(share, [channels, 1, *taps]), channels)
