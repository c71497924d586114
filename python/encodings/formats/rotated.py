"""Weights that are rotated and then rounded, with one scale for up to 256 steps of k.

A rotation leaves no outliers, so a long record loses little, and its products are summed as
integers throughout.
"""

from dataclasses import dataclass

import ml_dtypes
import numpy as np
from iree.compiler import ir

from kpad.base.symbolic import Dim
from kpad.base.weights import Array
from kpad.encodings.formats.base import Block
from kpad.encodings.formats.fields import CODES, FACTORS, SCALES, Field
from kpad.encodings.formats.grouped import GROUP, Grouped
from kpad.encodings.formats.rotation import LENGTHS, rotate, rotate_back
from kpad.encodings.formats.scaled_integers import (
    extremes_of,
    inverse_of,
    round_to_levels,
    smallest_int8_scales,
)

_WEIGHTS_AT_ONCE = 1 << 16  # their temporaries stay in the cache
_LEAST_FACTOR, _LARGEST_FACTOR = 8, 15  # A negative one is at least 9 in size.
_REACH = 7.9  # the level at which a group's largest weight is first tried
_RECORDS_REACH = 8.3  # and that of the record's largest, with the largest factor
_TRIES = (0, -1, 1)  # how the factors that are tried differ from the first


@dataclass(frozen=True)
class Rotated(Grouped):
    """A rotated weight is its level times its record's scale. `group` is the record's length.

    At 4 bits, each 32 levels also have a whole *factor*, and a level times it fits in a byte.
    A factor is stored as 4 bits with a sign, whose bit of value 8 is flipped when it is read.
    """

    expects_many_rows = False  # floats never multiply them

    @property
    def name(self) -> str:
        return f"int{self.bits}-r{self.group}"

    @property
    def has_factors(self) -> bool:
        return self.bits < 8

    @property
    def fields(self) -> dict[str, Field]:
        factors = {FACTORS: Field("i8", self.group // (2 * GROUP))} if self.has_factors else {}
        return {**super().fields, **factors}

    def encode(self, values: Array) -> Array:
        rows = values.reshape(-1, self.group)
        records, step = np.empty(len(rows), self.record), _WEIGHTS_AT_ONCE // self.group
        for start in range(0, len(rows), step):
            # Each record is a column of these, because NumPy is fast only along long rows.
            with np.errstate(invalid="ignore", over="ignore"):
                rotated = rotate(rows[start : start + step].T.astype(np.float32, order="C"))
            scales, factors = self.fit(rotated)
            groups = rotated.reshape(len(factors), -1, rotated.shape[1])
            round_to_levels(groups, (scales * factors)[:, None], self.bits, groups)
            records[start : start + step] = self.records(rotated, scales, factors)
        return records.reshape(*values.shape[:-1], -1)

    def fit(self, rotated: Array, costs: Array | None = None) -> tuple[Array, Array]:
        """The f32 scale of each column of f32[steps, count], and its factors as [group, count].

        `costs` says how much a squared error counts at each step.
        """
        if not self.has_factors:
            scales = smallest_int8_scales(rotated)
            return scales, np.ones((1, len(scales)), np.float32)
        groups = rotated.reshape(-1, GROUP, rotated.shape[1])
        extremes = extremes_of(groups.swapaxes(0, 1))
        scales = np.abs(extremes).max(axis=0) / np.float32(_RECORDS_REACH * _LARGEST_FACTOR)
        scales = scales.astype(ml_dtypes.bfloat16).astype(np.float32)
        # The levels reach further below zero, so a group's largest weight goes there.
        signs = np.where(extremes > 0, np.float32(-1), np.float32(1))
        first = np.rint(np.abs(extremes) * inverse_of(scales) / np.float32(_REACH))
        least = np.where(signs < 0, np.float32(_LEAST_FACTOR + 1), np.float32(_LEAST_FACTOR))
        costs = np.ones(len(rotated), np.float32) if costs is None else costs
        best, lowest = np.empty_like(first), np.full_like(first, np.inf)
        levels, errors = np.empty((2, *groups.shape), np.float32)
        for change in _TRIES:
            factors = signs * (first + change).clip(least, _LARGEST_FACTOR)
            np.multiply(groups, inverse_of(scales * factors)[:, None], out=errors)
            errors -= np.rint(errors, out=levels).clip(-self.middle, self.middle - 1, out=levels)
            np.square(errors, out=errors)
            cost = np.einsum("gk,gkn->gn", costs.reshape(-1, GROUP), errors) * factors**2
            np.copyto(best, factors, where=cost < lowest)
            np.minimum(cost, lowest, out=lowest)
        return scales, best

    def records(self, levels: Array, scales: Array, factors: Array) -> Array:
        """From levels of shape [steps, count], and what `fit` gave."""
        records = np.empty(len(scales), self.record)
        records[CODES] = self.words((levels + self.middle).astype(np.uint8).T)
        records[SCALES] = scales[:, None]
        if self.has_factors:
            nibbles = (factors.astype(np.int8).view(np.uint8) ^ 8) & 15
            records[FACTORS] = (nibbles[::2] | nibbles[1::2] << 4).T
        return records

    def decode(self, records: Array) -> Array:
        rotated = super().decode(records).reshape(-1, self.group)
        if self.has_factors:
            pairs = records[FACTORS].view(np.int8)
            factors = np.stack([pairs << 4, pairs], axis=-1) >> 4 ^ 8
            rotated.reshape(-1, GROUP)[...] *= factors.reshape(-1, 1)
        step = _WEIGHTS_AT_ONCE // self.group
        for part in (rotated[start : start + step] for start in range(0, len(rotated), step)):
            part[...] = rotate_back(part.T).T
        return rotated.reshape(*records.shape[:-1], -1)

    def factor(self, block: Block, k: Dim) -> ir.Value:
        """Emits the factor of step k, as i32."""
        b = block.b
        pair = b.convert("arith.extui", block.load(FACTORS, k, "i8"), b.i32)
        on_top = b.apply("arith.shli", pair, block.integer(28 - k // GROUP % 2 * 4))
        return b.apply("arith.xori", b.apply("arith.shrsi", on_top, 28), 8)

    def widen(self, block: Block, k: Dim) -> ir.Value:
        raise ValueError(f"only a matmul reads {self.name}, since it is rotated")


ALL_ROTATED = [Rotated(bits=bits, group=steps) for bits in (8, 4) for steps in LENGTHS]


def rotated_for(plain: Grouped, depth: int) -> Rotated | None:
    """The rotated format that holds a column in the fewest bytes, if `plain` takes no fewer."""

    def size(format: Grouped) -> int:
        return -(-depth // format.k_unit) * format.record.itemsize

    best = min((each for each in ALL_ROTATED if each.bits == plain.bits), key=size)
    return best if size(best) <= size(plain) else None
