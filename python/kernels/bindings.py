"""The tensors that a kernel reads and writes, addressed through their resolved encodings."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from iree.compiler import ir
from iree.compiler.dialects import llvm, memref, stream

from kpad.encodings import Layout
from kpad.encodings.registry import layout_of, storage_type
from kpad.ir.shapes import static_shape
from kpad.ir.structured import Position
from kpad.kernels.builder import Builder
from kpad.kernels.memory import Buffer
from kpad.kernels.team import as_i64, pointer_type
from kpad.symbolic import Dim


@dataclass(frozen=True)
class Binding:
    buffer: Buffer
    layout: Layout
    shape: Position

    @classmethod
    def open(cls, b: Builder, pointer: ir.Value, kind: ir.Type, shape: Position) -> "Binding":
        return cls(Buffer(b, pointer, kind.element_type), layout_of(kind), shape)

    def address(self, position: Sequence[Dim]) -> Dim:
        return self.layout.offset(position, self.shape)


def binding_pointer(
    binding: ir.Value, kind: ir.Type, shape: Position, emit: Callable[[Dim], ir.Value]
) -> ir.Value:
    storage = layout_of(kind).storage_shape(shape)
    spelled = static_shape(storage)
    sizes = [emit(size) for size in storage if not isinstance(size, int)]
    whole = stream.BindingSubspanOp(
        ir.MemRefType.get(spelled, _stored_element(kind)), binding, emit(0), sizes
    )
    return llvm.inttoptr(pointer_type(), as_i64(memref.extract_aligned_pointer_as_index(whole)))


def _stored_element(kind: ir.Type) -> ir.Type:
    element = storage_type(kind).element_type if kind.encoding else kind.element_type
    return ir.IntegerType.get_signless(8) if str(element) == "i1" else element
