"""The tensors that a kernel reads and writes, addressed through their resolved encodings."""

from collections.abc import Sequence
from dataclasses import dataclass

from iree.compiler import ir
from iree.compiler.dialects import memref, stream

from kpad.encodings import Layout
from kpad.encodings.registry import layout_of
from kpad.ir.shapes import DYNAMIC, static_shape
from kpad.ir.structured import Position
from kpad.kernels.builder import Builder
from kpad.kernels.memory import Buffer
from kpad.symbolic import Dim, product


@dataclass(frozen=True)
class Binding:
    buffer: Buffer
    layout: Layout
    shape: Position

    @classmethod
    def open(cls, b: Builder, argument: ir.Value, kind: ir.Type, shape: Position) -> "Binding":
        layout, element = layout_of(kind), kind.element_type
        stored = b.i8 if element == b.bool_type else element
        storage = layout.storage_shape(shape)
        whole = stream.BindingSubspanOp(
            ir.MemRefType.get(static_shape(storage), stored),
            argument,
            b.index(0),
            _dynamic(b, storage),
        ).result
        size = [product(storage)]
        flat = memref.ReinterpretCastOp(
            ir.MemRefType.get(static_shape(size), stored),
            whole,
            *([], _dynamic(b, size), []),
            *([0], static_shape(size), [1]),
        ).result
        return cls(Buffer(b, flat, element), layout, shape)

    def address(self, position: Sequence[Dim]) -> Dim:
        return self.layout.offset(position, self.shape)


def _dynamic(b: Builder, shape: Sequence[Dim]) -> list[ir.Value]:
    sizes = zip(shape, static_shape(shape), strict=True)
    return [b.index(size) for size, spelled in sizes if spelled == DYNAMIC]
