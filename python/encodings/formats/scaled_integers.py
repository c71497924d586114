"""The formats that kpad rounds weights to: int8 and int4, with a bf16 scale for each group."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np

from kpad.base.errors import ModelError
from kpad.base.weights import Array
from kpad.encodings.formats.fields import CODES, SCALES
from kpad.encodings.formats.grouped import Grouped

_GROUPS_AT_ONCE = 4096  # their temporaries stay in the cache
# A group's largest magnitude is tried at each of these int4 levels. Past 8 it is clipped.
_INT4_REACHES = (7.3, 7.9, 8.5)
_INT8_TRIES = 4


@dataclass(frozen=True)
class ScaledIntegers(Grouped):
    expects_many_rows = False  # only an output head multiplies them by floats

    @property
    def name(self) -> str:
        return f"int{self.bits}"

    def encode(self, values: Array) -> Array:
        rows = values.reshape(-1, values.shape[-1] // self.group, self.group)
        records = np.empty(rows.shape[:2], self.record)
        step = max(1, _GROUPS_AT_ONCE // len(rows))
        # Each group is a column of these, because NumPy is fast only along long rows.
        scratch = np.empty((3, self.group, step * len(rows)), np.float32)
        for start in range(0, rows.shape[1], step):
            part, packed = rows[:, start : start + step].T, records[:, start : start + step].T
            groups, codes, spare = scratch[:, :, : packed.size]
            groups.reshape(part.shape)[...] = part
            is_int4 = self.bits == 4
            scales = _fit_int4(groups, codes) if is_int4 else _fit_int8(groups, codes, spare)
            round_to_levels(groups, scales.astype(np.float32), self.bits, codes)
            codes += self.middle
            unsigned = codes.astype(np.uint8).reshape(part.shape)
            packed[CODES] = self.words(np.moveaxis(unsigned, 0, -1))
            packed[SCALES] = scales.reshape(*packed.shape, 1)
        return records.reshape(*values.shape[:-1], -1)


INT8, INT4 = ScaledIntegers(bits=8), ScaledIntegers(bits=4)


def _fit_int4(values: Array, codes: Array) -> Array:
    """Tries a few scales, refits each by least squares, and keeps the best of each group."""
    extreme = extremes_of(values)
    best, best_gain = extreme / -8, np.zeros_like(extreme)
    for reach in _INT4_REACHES:
        round_to_levels(values, extreme / -reach, 4, codes)
        overlap = np.einsum("kg,kg->g", codes, values)
        scales = overlap / np.maximum(np.einsum("kg,kg->g", codes, codes), 1)
        with np.errstate(over="ignore"):
            gain = scales * overlap
        best, best_gain = np.where(gain > best_gain, scales, best), np.maximum(best_gain, gain)
    return best.astype(ml_dtypes.bfloat16)


def _fit_int8(values: Array, steps: Array, codes: Array) -> Array:
    """Tries the smallest bf16 scales that clip nothing, and keeps the one that fits best.

    A refitted scale would gain less than its rounding to bf16 loses.
    """
    smallest = smallest_int8_scales(values).view(np.uint32)
    best, least = smallest.view(np.float32), np.full(len(smallest), np.inf, np.float32)
    for number in range(_INT8_TRIES):
        scales = (smallest + (number << 16)).view(np.float32)
        np.multiply(values, inverse_of(scales), out=steps)
        steps -= np.rint(steps, out=codes)
        error = np.sqrt(np.einsum("kg,kg->g", steps, steps)) * scales
        best, least = np.where(error < least, scales, best), np.minimum(least, error)
    return best.astype(ml_dtypes.bfloat16)


def smallest_int8_scales(values: Array) -> Array:
    """The smallest bf16 that clips nothing along the first axis, as f32."""
    bits: Array = ((np.abs(extremes_of(values)) / 127.49).view(np.uint32) + 0xFFFF) & 0xFFFF0000
    return bits.view(np.float32)


def extremes_of(values: Array) -> Array:
    """The value furthest from zero, along the first axis."""
    lowest, highest = values.min(axis=0), values.max(axis=0)
    extremes: Array = np.where(highest > -lowest, highest, lowest)
    if not np.isfinite(extremes).all():
        raise ModelError("a weight is NaN or infinite, and cannot be quantized")
    return extremes


def inverse_of(scales: Array) -> Array:
    """It is 0 for a scale too small to invert."""
    inverse: Array = np.divide(1, scales, out=np.zeros_like(scales), where=np.abs(scales) > 1e-37)
    return inverse


def round_to_levels(values: Array, scales: Array, bits: int, codes: Array) -> None:
    np.multiply(values, inverse_of(scales), out=codes)
    np.rint(codes, out=codes).clip(-(1 << bits - 1), (1 << bits - 1) - 1, out=codes)
