"""Resize, one axis at a time."""

from collections.abc import Sequence

from kpad.frontend.facts import Unsupported
from kpad.frontend.geometry import resize_axes
from kpad.lowering import formulas as f
from kpad.lowering.builder import Builder
from kpad.lowering.rules import Call, lowers
from kpad.lowering.scalars import F32, F64, INDEX, Scalar, constant, is_float, working_type
from kpad.lowering.tensors import Tensor
from kpad.symbolic import Dim, minimum


@lowers("Resize")
def _resize(b: Builder, op: Call) -> Tensor:
    if op.attr("coordinate_transformation_mode") == "tf_crop_and_resize" or op.attr("antialias", 0):
        raise Unsupported("tf_crop_and_resize and antialias are not supported")
    x = op[0]
    changed = {
        axis: (size, scale)
        for axis, (size, scale) in enumerate(resize_axes(op))
        if size != x.shape[axis] or scale not in (1, None)
    }
    for axis, (size, _) in changed.items():
        b.sizes.require_at_most(minimum(size, 1), x.shape[axis], f"axis {axis} is empty")
    if op.attr("mode", "nearest") != "nearest":
        for axis, (size, scale) in changed.items():
            x = _interpolate(b, op, x, axis, size, scale)
        return b.cast(x, op.result_type)

    def element(at: Sequence[Scalar]) -> Scalar:
        source = list(at)
        for axis, (size, scale) in changed.items():
            nearest = _rounded(op, _coordinate(b, op, at[axis], x.shape[axis], size, scale))
            source[axis] = nearest.to(INDEX).clamp(0, b.sizes.scalar(x.shape[axis] - 1))
        return b.read(x, source)

    shape = [changed[axis][0] if axis in changed else size for axis, size in enumerate(x.shape)]
    return b.generate(shape, x.dtype, element, x.layout)


def _coordinate(
    b: Builder, op: Call, index: Scalar, old: Dim, new: Dim, factor: float | None
) -> Scalar:
    """Where an output element lies in the input. In f32, as runtimes do, so that ties agree."""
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


def _cubic_weight(distance: Scalar, a: float) -> Scalar:
    near = (distance * (a + 2) - (a + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * a
    return (distance <= 1).select(near, far)


def _interpolate(
    b: Builder, op: Call, x: Tensor, axis: int, size: Dim, scale: float | None
) -> Tensor:
    dtype = working_type(x.dtype) if is_float(x.dtype) else F64
    is_cubic = op.attr("mode") == "cubic"

    def element(at: Sequence[Scalar]) -> Scalar:
        position = _coordinate(b, op, at[axis], x.shape[axis], size, scale).to(dtype)
        base = f.floor(position)
        total = weights = constant(0, dtype)
        for offset in (-1, 0, 1, 2) if is_cubic else (0, 1):
            index, distance = base.to(INDEX) + offset, abs(position - base - offset)
            inside = index.clamp(0, b.sizes.scalar(x.shape[axis] - 1))
            weight = 1 - distance
            if is_cubic:
                weight = _cubic_weight(distance, op.attr("cubic_coeff_a", -0.75))
            if op.attr("exclude_outside", 0):
                weight = inside.equals(index).select(weight, 0)
                weights = weights + weight
            total = total + weight * b.read(x, [*at[:axis], inside, *at[axis + 1 :]]).to(dtype)
        return total / weights if op.attr("exclude_outside", 0) else total

    return b.generate((*x.shape[:axis], size, *x.shape[axis + 1 :]), dtype, element, x.layout)
