"""Where the elements of an encoded tensor lie in memory."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kpad.symbolic import Dim, ceildiv, linearize
from kpad.weights import Array


@dataclass(frozen=True)
class Layout:
    """Row-major storage whose last k dim is lengthened by `zeros` and then by `gap`.

    With a `panel`, `panel_dim` is cut into strips of that width, and each strip is stored
    whole: [other dims..., strip, k dims..., panel]. The last strip is filled up with zeros.
    """

    k_dims: tuple[int, ...]
    zeros: int = 0  # written as zeros, so that a kernel may sum over them
    gap: int = 0  # never read; moves rows off each other's cache sets
    panel: int = 0
    panel_dim: int = 0

    @property
    def is_plain(self) -> bool:
        return not (self.zeros or self.gap or self.panel)

    def summed_shape(self, shape: Sequence[Dim]) -> list[Dim]:
        """The shape with its zeros."""
        return self._lengthened(shape, self.zeros)

    def storage_shape(self, shape: Sequence[Dim]) -> list[Dim]:
        padded = self._lengthened(shape, self.zeros + self.gap)
        if not self.panel:
            return padded
        return self._in_panels(padded, ceildiv(padded[self.panel_dim], self.panel), self.panel)

    def offset(self, position: Sequence[Dim], shape: Sequence[Dim]) -> Dim:
        if self.panel:
            column = position[self.panel_dim]
            position = self._in_panels(position, column // self.panel, column % self.panel)
        return linearize(position, self.storage_shape(shape))

    def pack(self, array: Array) -> Array:
        """The storage of a constant."""
        extra = [0] * array.ndim
        extra[self.k_dims[-1]] = self.zeros + self.gap
        if self.panel:
            extra[self.panel_dim] = -array.shape[self.panel_dim] % self.panel
        if any(extra):
            array = np.pad(array, [(0, count) for count in extra])
        if self.panel:
            columns_last = np.moveaxis(array[..., None], (self.panel_dim, -1), (-1, self.panel_dim))
            strips = columns_last.reshape(*columns_last.shape[:-1], -1, self.panel)
            order = [*self._other_dims(array.ndim), array.ndim, *self.k_dims, array.ndim + 1]
            array = strips.transpose(self.panel_dim, *order)[0]
        return np.ascontiguousarray(array)

    def unpack(self, storage: Array, shape: Sequence[int]) -> Array:
        """The elements of a tensor of this shape, without the padding."""
        if self.panel:
            others = self._other_dims(len(shape))
            columns_last = np.moveaxis(storage, len(others), -2)
            columns_last = columns_last.reshape(*columns_last.shape[:-2], -1)
            storage = columns_last.transpose(np.argsort([*others, *self.k_dims, self.panel_dim]))
        return np.ascontiguousarray(storage[tuple(map(slice, shape))])

    def _lengthened(self, shape: Sequence[Dim], extra: int) -> list[Dim]:
        return [size + extra * (axis in self.k_dims[-1:]) for axis, size in enumerate(shape)]

    def _other_dims(self, rank: int) -> list[int]:
        return [axis for axis in range(rank) if axis not in (*self.k_dims, self.panel_dim)]

    def _in_panels(self, items: Sequence[Dim], strip: Dim, within: Dim) -> list[Dim]:
        others = [items[axis] for axis in self._other_dims(len(items))]
        return [*others, strip, *(items[axis] for axis in self.k_dims), within]
