"""An orthogonal map of a record's steps, which spreads each outlier over all of them.

It flips some signs, so that a common mean is spread too, and then takes a Hadamard transform. A
length of three times a power of two is three such transforms, mixed by a reflection. Weights and
activations get the same map, which leaves their dot product as it was.
"""

from functools import cache

import numpy as np
from iree.compiler import ir

from kpad.base.weights import Array
from kpad.ir.arithmetic import Arithmetic
from kpad.ir.value_types import width_of

LENGTHS = (256, 192, 128, 64)

_PRIME = 257  # Its squares give signs whose spectrum is nearly flat.


def gain(steps: int) -> int:
    """What `rotate` multiplies a dot product by. It is the length of the Hadamard transforms."""
    return steps & -steps


def rotate(records: Array) -> Array:
    """Maps each column of f32[steps, count]."""
    return _mix(np.multiply(records, _signs(len(records))[:, None], order="C"))


def rotate_back(records: Array) -> Array:
    """The inverse of `rotate`."""
    steps = len(records)
    plain = _mix(np.multiply(records, np.float32(1 / gain(steps)), order="C"))
    plain *= _signs(steps)[:, None]
    return plain


def emit_rotation(b: Arithmetic, x: ir.Value) -> ir.Value:
    """Emits `rotate` over its `gain`, for one vector."""
    steps = width_of(x)
    assert isinstance(steps, int)
    lanes, size = np.arange(steps), gain(steps)

    def constant(numbers: Array) -> ir.Value:
        return b.literal(ir.DenseElementsAttr.get(numbers.astype(np.float32), type=x.type))

    x = b.multiply(x, constant(_signs(steps) / size))
    for distance in (1 << n for n in range(size.bit_length() - 1)):
        partners = b.shuffle(x, x, (lanes ^ distance).tolist())
        x = b.fma(x, constant(np.where(lanes & distance, -1, 1)), partners)
    if size < steps:
        second, third = (b.shuffle(x, x, np.roll(lanes, n * size).tolist()) for n in (1, 2))
        x = b.fma(b.add(b.add(x, second), third), -2 / 3, x)
    return x


@cache
def _signs(steps: int) -> Array:
    squares = np.arange(_PRIME) ** 2 % _PRIME
    return np.where(np.isin(np.arange(1, steps + 1), squares), 1, -1).astype(np.float32)


def _mix(records: Array) -> Array:
    """The transform without the signs. It overwrites its argument."""
    size, count, spare = gain(len(records)), records.shape[1], np.empty_like(records)
    for distance in (1 << n for n in range(size.bit_length() - 1)):
        old, new = (each.reshape(-1, 2, distance * count) for each in (records, spare))
        np.add(old[:, 0], old[:, 1], out=new[:, 0])
        np.subtract(old[:, 0], old[:, 1], out=new[:, 1])
        records, spare = spare, records
    if size < len(records):
        thirds = records.reshape(3, size, count)
        thirds -= thirds.sum(axis=0) * np.float32(2 / 3)
    return records
