"""Gradients of ops that rearrange, pick or reduce elements."""

from onnx_ir import DataType, Value

from kpad.autodiff.backward import Backward, differentiates, require_first
from kpad.frontend import geometry
from kpad.frontend.facts import Unsupported


@differentiates("Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")
def _reshape(g: Backward, position: int) -> Value:
    return g.shaped(g.dy, g[0])


@differentiates("Transpose")
def _transpose(g: Backward, position: int) -> Value:
    axes = list(g.attr("perm") or reversed(range(len(g.op.shape()))))
    return g.Transpose(g.dy, perm=[axes.index(axis) for axis in sorted(axes)])


@differentiates("Expand")
def _expand(g: Backward, position: int) -> Value:
    return g.unbroadcast(g.dy, 0)


@differentiates("Tile")
def _tile(g: Backward, position: int) -> Value:
    pairs = g.Concat(g.Unsqueeze(g[1], [1]), g.Unsqueeze(g.Shape(g[0]), [1]), axis=1)
    copies = g.Reshape(g.dy, g.Reshape(pairs, [-1]), allowzero=1)
    return g.shaped(g.sum(copies, range(0, 2 * len(g.op.shape()), 2)), g[0])


@differentiates("Concat")
def _concat(g: Backward, position: int) -> Value:
    axis, count = g.op.axis(g.attr("axis")), len(g.op.facts)
    sizes = g.Concat(*(g.Shape(g[i], start=axis, end=axis + 1) for i in range(count)), axis=0)
    return g.node("Split", [g.dy, sizes], {"axis": axis}, count)[position]


@differentiates("Split")
def _split(g: Backward, position: int) -> Value:
    return g.Concat(*map(g.incoming, range(len(g.op.node.outputs))), axis=g.attr("axis", 0))


@differentiates("Pad")
def _pad(g: Backward, position: int) -> Value:
    require_first(position)
    if g.attr("mode", "constant") != "constant":
        raise Unsupported("there is a rule only for constant padding")
    return g.Pad(g.dy, g.Neg(g[1]), None, g[3] if g.op.has(3) else None)


@differentiates("Trilu")
def _triangle(g: Backward, position: int) -> Value:
    return g.Trilu(g.dy, *g.op.node.inputs[1:], upper=g.attr("upper"))


@differentiates("CumSum")
def _cumulative_sum(g: Backward, position: int) -> Value:
    return g.CumSum(g.dy, g[1], exclusive=g.attr("exclusive"), reverse=1 - g.attr("reverse", 0))


def _put_back(g: Backward, rows: Value, rank: int, axis: int, indices: Value, count: int) -> Value:
    """Undoes a Gather along an axis of input 0, whose indices have `count` axes."""
    picked = range(axis, axis + count)
    rows = g.Transpose(rows, perm=[*picked, *(a for a in range(rank) if a not in picked)])
    length = g.Shape(g[0], start=axis, end=axis + 1)
    shape = g.Concat(length, g.Shape(rows, start=count), axis=0)
    zeros = g.Expand(g.CastLike(g.Constant(value_float=0.0), rows), shape)
    places = g.Unsqueeze(g.Cast(indices, to=DataType.INT64), [-1])
    order = list(range(1, len(g.op.shape())))
    order.insert(axis, 0)
    return g.Transpose(g.ScatterND(zeros, places, rows, reduction="add"), perm=order)


@differentiates("Gather")
def _gather(g: Backward, position: int) -> Value:
    axis, count, rank = g.op.axis(g.attr("axis", 0)), len(g.op.shape(1)), len(g.result_shape)
    if count == 0:
        return _put_back(g, g.Unsqueeze(g.dy, [axis]), rank + 1, axis, g.Unsqueeze(g[1], [0]), 1)
    return _put_back(g, g.dy, rank, axis, g[1], count)


@differentiates("GatherElements")
def _gather_elements(g: Backward, position: int) -> Value:
    return g.ScatterElements(g.filled(0.0, g[0]), g[1], g.dy, axis=g.attr("axis"), reduction="add")


@differentiates("Slice")
def _slice(g: Backward, position: int) -> Value:
    result, rank = g.dy, len(g.op.shape())
    axes = g.op.axes(g.op.ints(3) if g.op.has(3) else range(len(g.op.dims(1))))
    for entry, axis in enumerate(axes):
        span = geometry.slice_spans(g.op)[axis]
        if span.step == 1 and isinstance(span.start, int):
            missing = g.Sub(g.length(g[0], axis), g.length(g.y, axis))
            after = g.Unsqueeze(g.Sub(missing, span.start), [0])
            result = g.Pad(result, g.Concat([span.start], after, axis=0), None, [axis])
        else:
            start, end = (g.Cast(g.Gather(g[i], [entry]), to=DataType.INT64) for i in (1, 2))
            step = [g.op.ints(4)[entry] if g.op.has(4) else 1]
            taken = g.Slice(g.Range(0, g.length(g[0], axis), 1), start, end, [0], step)
            result = _put_back(g, result, rank, axis, taken, 1)
    return result


def _reduced(g: Backward) -> tuple[list[int], Value, Value]:
    """The axes, and the result and its gradient with those axes kept."""
    if g.op.kind.startswith("Global"):
        return list(range(2, len(g.op.shape()))), g.y, g.dy
    axes = geometry.reduced_axes(g.op)
    if g.attr("keepdims", 1) or not axes:
        return axes, g.y, g.dy
    return axes, g.Unsqueeze(g.y, axes), g.Unsqueeze(g.dy, axes)


@differentiates("GlobalAveragePool", "ReduceMean", "ReduceSum")
def _sum(g: Backward, position: int) -> Value:
    axes, _, dy = _reduced(g)
    if g.op.kind != "ReduceSum" and axes:
        dy = g.Div(dy, g.CastLike(g.ReduceProd(g.Gather(g.Shape(g[0]), axes), keepdims=0), dy))
    return g.Expand(dy, g.Shape(g[0]))


@differentiates("GlobalMaxPool", "ReduceMax", "ReduceMin")
def _extreme(g: Backward, position: int) -> Value:
    """Elements that tie share the gradient."""
    axes, y, dy = _reduced(g)
    hits = g.CastLike(g.Equal(g[0], y), y)
    return g.Mul(hits, g.Div(dy, g.sum(hits, axes)))


@differentiates("ReduceL2")
def _length(g: Backward, position: int) -> Value:
    _, y, dy = _reduced(g)
    return g.Mul(g[0], g.where(g.Greater(y, 0.0), g.Div(dy, y)))


@differentiates("ReduceLogSumExp")
def _log_sum_exp(g: Backward, position: int) -> Value:
    _, y, dy = _reduced(g)
    return g.Mul(g.Exp(g.Sub(g[0], y)), dy)
