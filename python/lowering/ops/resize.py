"""Resize."""

import itertools
import math
from collections.abc import Mapping, Sequence

from onnx_ir import DataType

from kpad.frontend.facts import Unsupported
from kpad.frontend.geometry import resize_axes
from kpad.lowering import formulas as f
from kpad.lowering.builder import Builder
from kpad.lowering.rules import Call, lowers
from kpad.lowering.scalars import F32, F64, INDEX, Scalar, constant, is_float, working_type
from kpad.lowering.tensors import Tensor
from kpad.symbolic import Dim, minimum

_MAX_SHRINK = 64  # with antialias, whose taps are unrolled


@lowers("Resize")
def _resize(b: Builder, op: Call) -> Tensor:
    x = op[0]
    changed = {
        axis: (size, scale)
        for axis, (size, scale) in enumerate(resize_axes(op))
        if size != x.shape[axis] or scale not in (1, None) or _region(op, axis) != (0, 1)
    }
    for axis, (size, _) in changed.items():
        b.sizes.require_at_most(minimum(size, 1), x.shape[axis], f"axis {axis} is empty")
    if op.attr("mode", "nearest") != "nearest":
        # A few taps are cheaper than a pass over memory, so bilinear takes one step.
        is_few = op.attr("mode") == "linear" and len(changed) == 2 and not op.attr("antialias", 0)
        for step in [changed] if is_few else [{axis: changed[axis]} for axis in changed]:
            x = _interpolate(b, op, x, step)
        return _extrapolated(b, op, b.cast(x, op.result_type), changed)

    def element(at: Sequence[Scalar]) -> Scalar:
        source = list(at)
        for axis, (size, scale) in changed.items():
            nearest = _rounded(op, _coordinate(b, op, at[axis], axis, size, scale))
            source[axis] = nearest.to(INDEX).clamp(0, b.sizes.scalar(x.shape[axis] - 1))
        return b.read(x, source)

    shape = [changed[axis][0] if axis in changed else size for axis, size in enumerate(x.shape)]
    return _extrapolated(b, op, b.generate(shape, x.dtype, element, x.layout), changed)


def _region(op: Call, axis: int) -> tuple[float, float]:
    """The part of an axis that is resized, as shares of its length."""
    axes = op.axes(op.attr("axes") or range(op[0].rank))
    if op.attr("coordinate_transformation_mode") != "tf_crop_and_resize" or axis not in axes:
        return 0, 1
    if op.array(1).size != 2 * len(axes):
        raise op.error(f"its roi must have {2 * len(axes)} elements")
    start, end = op.array(1).reshape(2, -1)[:, axes.index(axis)]
    return float(start), float(end)


def _extrapolated(
    b: Builder, op: Call, x: Tensor, changed: Mapping[int, tuple[Dim, float | None]]
) -> Tensor:
    if op.attr("coordinate_transformation_mode") != "tf_crop_and_resize":
        return x

    def body(at: Sequence[Scalar], element: Scalar) -> Scalar:
        for axis, (size, scale) in changed.items():
            position = _coordinate(b, op, at[axis], axis, size, scale)
            is_outside = (position < 0) | (position > b.sizes.scalar(op[0].shape[axis] - 1).to(F32))
            element = is_outside.select(op.attr("extrapolation_value", 0.0), element)
        return element

    return b.generate(x.shape, x.dtype, body, x.layout, [(x, range(x.rank))])


def _coordinate(
    b: Builder, op: Call, index: Scalar, axis: int, new: Dim, factor: float | None
) -> Scalar:
    """Where an output element lies in the input. In f32, as runtimes do, so that ties agree."""
    old = op[0].shape[axis]
    at, before, after = (s.to(F32) for s in (index, b.sizes.scalar(old), b.sizes.scalar(new)))
    scale = after / before if factor is None else constant(factor, F32)
    centered = (at + 0.5) / scale - 0.5
    match op.attr("coordinate_transformation_mode", "half_pixel"):
        case "half_pixel":
            return centered
        case "half_pixel_symmetric":
            return before * 0.5 * (1 - after / (scale * before)) + centered
        case "pytorch_half_pixel":
            return (after > 1).select(centered, 0)
        case "align_corners":
            return (after > 1).select(at * (before - 1) / (after - 1), 0)
        case "asymmetric":
            return at / scale
        case "tf_crop_and_resize":
            start, end = _region(op, axis)
            span = (before - 1) * (end - start)
            return (after > 1).select(at * span / (after - 1), span * 0.5) + (before - 1) * start
        case other:
            raise op.error(f"'{other}' is not a coordinate transformation mode")


def _rounded(op: Call, x: Scalar) -> Scalar:
    match op.attr("nearest_mode", "round_prefer_floor"):
        case "floor":
            return f.floor(x)
        case "ceil":
            return f.ceil(x)
        case "round_prefer_ceil":
            return f.floor(x + 0.5)
        case _:
            return f.ceil(x - 0.5)


def cubic_weight(distance: Scalar, a: float) -> Scalar:
    near = (distance * (a + 2) - (a + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * a
    return (distance <= 1).select(near, (distance < 2).select(far, 0))


def _antialiasing(op: Call, old: Dim, new: Dim, scale: float | None) -> float:
    """What distances are multiplied by, so that the filter widens where the image shrinks."""
    if not op.attr("antialias", 0):
        return 1.0
    if scale is None:
        op.constant(3)
    if scale is None and isinstance(old, int) and isinstance(new, int):
        scale = new / old
    if scale is None or scale < 1 / _MAX_SHRINK:
        raise Unsupported(f"antialias needs a static scale of at least 1/{_MAX_SHRINK}")
    return min(scale, 1.0)


def _taps(
    b: Builder, op: Call, index: Scalar, axis: int, size: Dim, scale: float | None, dtype: DataType
) -> list[tuple[Scalar, Scalar]]:
    """The input indices along one axis that an output index reads, with their weights."""
    old, is_cubic = op[0].shape[axis], op.attr("mode") == "cubic"
    squeeze = _antialiasing(op, old, size, scale)
    reach = math.ceil((1 + is_cubic) / squeeze)
    position = _coordinate(b, op, index, axis, size, scale).to(dtype)
    base, taps = f.floor(position), []
    for offset in range(1 - reach, reach + 1):
        wanted, distance = base.to(INDEX) + offset, abs(position - base - offset) * squeeze
        inside = wanted.clamp(0, b.sizes.scalar(old - 1))
        weight = (1 - distance).max(0)
        if is_cubic:
            weight = cubic_weight(distance, op.attr("cubic_coeff_a", -0.75))
        if op.attr("exclude_outside", 0):
            weight = inside.equals(wanted).select(weight, 0)
        taps.append((inside, weight))
    if op.attr("exclude_outside", 0) or squeeze < 1:
        total = sum((weight for _, weight in taps), constant(0, dtype))
        return [(inside, weight / total) for inside, weight in taps]
    return taps


def _interpolate(
    b: Builder, op: Call, x: Tensor, changed: Mapping[int, tuple[Dim, float | None]]
) -> Tensor:
    dtype = working_type(x.dtype) if is_float(x.dtype) else F64

    def element(at: Sequence[Scalar]) -> Scalar:
        axes = [_taps(b, op, at[axis], axis, *changed[axis], dtype) for axis in changed]
        total = constant(0, dtype)
        for corner in itertools.product(*axes):
            moved = {axis: index for axis, (index, _) in zip(changed, corner, strict=True)}
            term = b.read(x, [moved.get(axis, index) for axis, index in enumerate(at)]).to(dtype)
            total = total + math.prod((weight for _, weight in corner), start=term)
        return total

    shape = [changed[axis][0] if axis in changed else size for axis, size in enumerate(x.shape)]
    return b.generate(shape, dtype, element, x.layout)
