"""Which ops kpad's own kernels can compute."""

from iree.compiler import ir

from kpad.ir.contraction import as_contraction
from kpad.ir.indexing import PIECEWISE, SOFTMAX, is_view
from kpad.ir.ops import element_type, is_tensor, ops_of, terminator_of
from kpad.ir.structured import as_structured

_ELEMENTS = {"f32", "f64", "i1", "i8", "i16", "i32", "i64"}
_SCALARS = {*_ELEMENTS, "index"}
_MAX_OPERANDS = 16  # keeps a region well under IREE's limit on bindings


def is_native(op: ir.Operation) -> bool:
    if len(op.results) != 1 or not is_tensor(op.result) or len(op.operands) > _MAX_OPERANDS:
        return False
    if not all(map(_is_supported, [*op.operands, op.result])):
        return False
    if op.name == SOFTMAX:
        after_axis = op.result.type.shape[op.attributes["dimension"].value + 1 :]
        return is_f32(op) and all(size == 1 for size in after_axis)
    if op.name == "tensor.pad":
        padding = terminator_of(op).operands[0]
        return (
            len(ops_of(op.regions[0].blocks[0])) == 1 and padding.owner != op.regions[0].blocks[0]
        )
    if structured := as_structured(op):
        if as_contraction(op) and not is_f32(op):
            return False
        return all(map(_is_native_scalar_op, structured.scalar_ops()))
    return op.name in (*PIECEWISE, "tensor.empty") or is_view(op)


def is_f32(op: ir.Operation) -> bool:
    return all(isinstance(element_type(value), ir.F32Type) for value in op.operands)


def _is_supported(value: ir.Value) -> bool:
    if is_tensor(value):
        return str(value.type.element_type) in _ELEMENTS and 0 not in value.type.shape
    return str(value.type) in _SCALARS


def _is_native_scalar_op(op: ir.Operation) -> bool:
    known = op.name.startswith(("arith.", "math.")) or op.name in ("linalg.index", "tensor.extract")
    return known and len(op.results) == 1 and all(map(_is_supported, [*op.operands, op.result]))
