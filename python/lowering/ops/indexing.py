"""Ops that read at indices taken from a tensor. An index out of range is clamped."""

from collections.abc import Sequence

from kpad.frontend.folding import check_indices
from kpad.lowering import views
from kpad.lowering.builder import Builder
from kpad.lowering.rules import Call, lowers
from kpad.lowering.scalars import I64, INDEX, Scalar
from kpad.lowering.tensors import Tensor, natural
from kpad.symbolic import Dim, minimum, product


def _wrapped(b: Builder, index: Scalar, size: Dim) -> Scalar:
    index = index.to(INDEX)
    return (
        (index < 0).select(index + b.sizes.scalar(size), index).clamp(0, b.sizes.scalar(size - 1))
    )


def _check_axis(b: Builder, op: Call, axis: int) -> None:
    size, cause = op[0].shape[axis], f"an index is out of range for axis {axis}"
    if op.fact(1).tensor is None:
        b.sizes.require_at_most(minimum(product(op.shape(1)), 1), size, cause)
    elif (indices := op.array(1)).size:
        check_indices(op, indices, size)
        b.sizes.require_at_most(max(int(indices.max()) + 1, -int(indices.min())), size, cause)


@lowers("Gather")
def _gather(b: Builder, op: Call) -> Tensor:
    x, axis = op[0], op.axis(op.attr("axis", 0))
    _check_axis(b, op, axis)
    if op.fact(1).tensor is not None and op.fact(1).size == 1:
        [index] = op.ints(1)
        row = views.take_along(b, x, axis, index if index >= 0 else x.shape[axis] + index, 1)
        return views.reshape(b, row, op.result_shape)
    end = axis + op[1].rank

    def element(at: Sequence[Scalar], index: Scalar) -> Scalar:
        return b.read(x, [*at[:axis], _wrapped(b, index, x.shape[axis]), *at[end:]])

    return b.generate(op.result_shape, x.dtype, element, inputs=[(op[1], range(axis, end))])


@lowers("GatherElements")
def _gather_elements(b: Builder, op: Call) -> Tensor:
    x, indices, axis = op[0], op[1], op.axis(op.attr("axis", 0))
    _check_axis(b, op, axis)
    b.sizes.require_equal(indices.rank, x.rank, "its data and indices differ in rank")
    for other in natural(x.rank):
        if other != axis:
            cause = f"its indices are longer than its data on axis {other}"
            b.sizes.require_at_most(indices.shape[other], x.shape[other], cause)

    def element(at: Sequence[Scalar], index: Scalar) -> Scalar:
        return b.read(x, [*at[:axis], _wrapped(b, index, x.shape[axis]), *at[axis + 1 :]])

    return b.generate(indices.shape, x.dtype, element, inputs=[(indices, natural(x.rank))])


@lowers("GatherND")
def _gather_nd(b: Builder, op: Call) -> Tensor:
    x, indices, shared = op[0], op[1], op.attr("batch_dims", 0)
    lead, depth = indices.rank - 1, indices.shape[-1]
    if not isinstance(depth, int):
        raise op.error("the last axis of its indices must have a static size")
    for axis in range(shared):
        b.sizes.require_equal(x.shape[axis], indices.shape[axis], "its batch axes differ")
    indexed = x.shape[shared : shared + depth]
    for size in indexed:
        b.sizes.require_at_most(
            minimum(product(indices.shape), 1), size, "an indexed axis is empty"
        )

    def element(at: Sequence[Scalar]) -> Scalar:
        picked = [
            _wrapped(b, b.read(indices, [*at[:lead], b.sizes.scalar(position)]), size)
            for position, size in enumerate(indexed)
        ]
        return b.read(x, [*at[:shared], *picked, *at[lead:]])

    return b.generate((*indices.shape[:-1], *x.shape[shared + depth :]), x.dtype, element)


@lowers("OneHot")
def _one_hot(b: Builder, op: Call) -> Tensor:
    indices, values, [depth] = op[0], op[2], op.dims(1)
    axis, size = op.axis(op.attr("axis", -1), indices.rank + 1), b.sizes.scalar
    b.sizes.require_at_most(1, depth, "its depth must be positive")
    shape = (*indices.shape[:axis], depth, *indices.shape[axis:])

    def element(at: Sequence[Scalar], index: Scalar) -> Scalar:
        index = index.to(I64).to(INDEX)
        is_hot = (index < 0).select(index + size(depth), index).equals(at[axis])
        return is_hot.select(b.read(values, [size(1)]), b.read(values, [size(0)]))

    others = [other for other in natural(len(shape)) if other != axis]
    return b.generate(shape, values.dtype, element, inputs=[(indices, others)])


@lowers("ReverseSequence")
def _reverse_sequence(b: Builder, op: Call) -> Tensor:
    x, batch, time = op[0], op.attr("batch_axis", 1), op.attr("time_axis", 0)
    lengths = views.conform(b, op[1], [x.shape[batch]], "it needs one length per sequence")

    def element(at: Sequence[Scalar], length: Scalar) -> Scalar:
        mirrored = length.to(INDEX).min(b.sizes.scalar(x.shape[time])) - 1 - at[time]
        return b.read(x, [*at[:time], (mirrored < 0).select(at[time], mirrored), *at[time + 1 :]])

    return b.generate(x.shape, x.dtype, element, inputs=[(lengths, [batch])])
