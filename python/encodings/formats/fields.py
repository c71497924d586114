"""Formats whose records hold other values beside the elements, such as scales."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from kpad.base.symbolic import Dim
from kpad.base.weights import Array
from kpad.encodings.formats.base import Format

CODES = "codes"  # the field that holds the elements themselves
SCALES, FACTORS, CORRECTIONS = "scales", "factors", "corrections"

DTYPES: dict[str, np.dtype[Any]] = {
    **{f"i{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "f16": np.dtype(np.float16),
    "f32": np.dtype(np.float32),
}


class Field(NamedTuple):
    """A part of a record. Its items share the record's steps of k equally."""

    type: str  # of an item, as MLIR spells it
    items: int = 1


@dataclass(frozen=True)
class Fielded(Format, ABC):
    """A block is [field, item, column], so `fields` decides every address.

    It is stored as bytes, unless `stored_as` names a type that no field is narrower than.
    """

    holds = "f32"
    stored_as = "i8"

    @property
    @abstractmethod
    def fields(self) -> dict[str, Field]:
        """In the order that they are stored: wider items first, so that each is aligned."""

    @cached_property
    def record(self) -> np.dtype[Any]:
        return np.dtype([(name, DTYPES[f.type], (f.items,)) for name, f in self.fields.items()])

    def element_bytes(self, own: int) -> int:
        return DTYPES[self.stored_as].itemsize

    def block_size(self, columns: int) -> int:
        return columns * self.record.itemsize // self.element_bytes(0)

    def place(self, k: Dim, column: Dim, columns: int, field: str = "") -> Dim:
        """With no `field`, it is the byte that holds the element's code."""
        kind, items = self.fields[field or CODES]
        unit = self.element_bytes(0)
        size, item = DTYPES[kind].itemsize // unit, k // (self.k_unit // items) if items > 1 else 0
        start = self._bytes_of(field or CODES, columns).start // unit
        first: Dim = start + (item * columns + column) * size
        return first if field else first + k % min(size, self.k_unit // items)

    def interleave(self, records: Array) -> Array:
        *outer, columns = records.shape
        blocks = np.zeros((*outer, self.block_size(columns)), np.int8)
        for name in self.fields:
            self._items(blocks, name)[...] = records[name].swapaxes(-1, -2)
        return blocks

    def separate(self, blocks: Array) -> Array:
        *outer, size = blocks.shape
        records = np.empty((*outer, size // self.record.itemsize), self.record)
        for name in self.fields:
            records[name] = self._items(blocks, name).swapaxes(-1, -2)
        return records

    def _items(self, blocks: Array, field: str) -> Array:
        """A view of one field of the blocks, as [..., item, column]."""
        (kind, items), columns = self.fields[field], blocks.shape[-1] // self.record.itemsize
        part = blocks[..., self._bytes_of(field, columns)].view(DTYPES[kind])
        return part.reshape(*blocks.shape[:-1], items, columns)

    def _bytes_of(self, field: str, columns: int) -> slice:
        assert self.record.fields is not None
        items, start = self.record.fields[field][:2]
        return slice(start * columns, (start + items.itemsize) * columns)
