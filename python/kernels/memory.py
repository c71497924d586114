"""Loads and stores at symbolic addresses, in the cheapest form that the address allows."""

from dataclasses import dataclass

from iree.compiler import ir
from iree.compiler.dialects import arith, memref, vector

from kpad.ir.ops import element_bytes
from kpad.kernels.builder import SCALAR, Builder, Lanes
from kpad.kernels.values import type_of
from kpad.symbolic import Dim, stride_along, substitute

CACHE_LINE = 64


@dataclass(frozen=True)
class Buffer:
    """A flat memref. Bools are stored as bytes."""

    b: Builder
    base: ir.Value
    element: ir.Type

    @classmethod
    def on_stack(cls, b: Builder, size: int, element: ir.Type | None = None) -> "Buffer":
        return cls(b, b.scratch(size, element or b.f32), element or b.f32)

    @property
    def element_bytes(self) -> int:
        return element_bytes(self.base.type.element_type)

    def load(self, address: Dim, lanes: Lanes = SCALAR) -> ir.Value:
        """A scalar if every lane has the same address. Inactive lanes are zero."""
        value = self._load(address, lanes)
        if self.element == self.b.bool_type:
            return self.b.compare_integers(arith.CmpIPredicate.ne, value, 0)
        return value

    def store(self, value: ir.Value, address: Dim, lanes: Lanes = SCALAR) -> None:
        b = self.b
        if self.element == b.bool_type:
            value = b.convert("arith.extui", value, b.i8)
        if not b.varying(address):
            memref.store(value, self.base, [b.index(address)])
            return
        value = b.splat(value, lanes.width)
        if not self._is_contiguous(address, lanes):
            start, offsets = self._scattered(address, lanes)
            vector.scatter(None, self.base, [start], offsets, self._mask(lanes), value)
        elif lanes.mask is None:
            vector.store(value, self.base, [self._first(address, lanes)])
        else:
            vector.maskedstore(self.base, [self._first(address, lanes)], lanes.mask, value)

    def load_vector(self, start: Dim, width: int) -> ir.Value:
        lanes = self.b.lanes(width)
        return self.load(start + lanes.index, lanes)

    def store_vector(self, value: ir.Value, start: Dim, width: int) -> None:
        lanes = self.b.lanes(width)
        self.store(value, start + lanes.index, lanes)

    def prefetch(self, address: Dim, locality: int = 2, write: bool = False) -> None:
        """The address need not be inside the buffer."""
        memref.prefetch(self.base, [self.b.index(address)], write, locality, True)

    def _load(self, address: Dim, lanes: Lanes) -> ir.Value:
        b, stored = self.b, self.base.type.element_type
        if not b.varying(address):
            return memref.load(self.base, [b.index(address)])
        kind, zeros = type_of(stored, lanes.width), b.constant(0, stored, lanes.width)
        if not self._is_contiguous(address, lanes):
            start, offsets = self._scattered(address, lanes)
            return vector.gather(kind, self.base, [start], offsets, self._mask(lanes), zeros)
        if lanes.mask is None:
            return vector.load(kind, self.base, [self._first(address, lanes)])
        return vector.maskedload(kind, self.base, [self._first(address, lanes)], lanes.mask, zeros)

    def _is_contiguous(self, address: Dim, lanes: Lanes) -> bool:
        return self.b.varying(address) == {lanes.name} and stride_along(address, lanes.name) == 1

    def _first(self, address: Dim, lanes: Lanes) -> ir.Value:
        return self.b.index(substitute(address, {lanes.name: 0}))

    def _scattered(self, address: Dim, lanes: Lanes) -> tuple[ir.Value, ir.Value]:
        b, stride = self.b, stride_along(address, lanes.name)
        is_regular = b.varying(address) == {lanes.name} and isinstance(stride, int)
        if is_regular and isinstance(stride, int) and abs(stride) * lanes.width < 1 << 31:
            return self._first(address, lanes), b.steps(lanes.width, stride, b.i32)
        return b.index(0), b.index(address)

    def _mask(self, lanes: Lanes) -> ir.Value:
        return lanes.mask or self.b.constant(1, self.b.bool_type, lanes.width)
