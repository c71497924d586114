from dataclasses import dataclass

from iree.compiler import ir
from iree.compiler.dialects import arith, linalg, tensor

from kpad.encodings import SetEncodingOp, encoded_type, encoding_of
from kpad.encodings.registry import layout_of, storage_type
from kpad.ir.contraction import as_contraction
from kpad.ir.locations import error_at
from kpad.ir.ops import (
    PACKED,
    REGION,
    SET_ENCODING,
    UNSET_ENCODING,
    create_empty,
    erase_dead_ops,
    find_ops,
    replace_op,
)
from kpad.ir.regions import dissolve, enclosing_region, is_inside, region_ops
from kpad.ir.shapes import Shapes
from kpad.passes.access import is_reduction
from kpad.passes.base import Compilation, Pass
from kpad.passes.encoded_values import is_encoded_view, retype, shared_zeros

_TAKE_STORAGE = ("flow.dispatch", "flow.return")


@dataclass(frozen=True)
class MaterializeEncodings(Pass):
    """Replaces resolved encodings by larger plain tensors, with pads and slices where IREE
    generates the kernel. Regions that have no padding left are handed back to IREE."""

    name = "kpad-materialize-encodings"

    def run(self, module: ir.Operation, compilation: Compilation) -> None:
        erase_dead_ops(module)
        for region in find_ops(module, REGION):
            if not any(encoding_of(v.type) for op in find_ops(region) for v in op.operands):
                dissolve(region)
        ops = find_ops(module)
        encoded = [value for op in ops for value in op.results if encoding_of(value.type)]
        for op in ops:
            _check(op)
        shapes = Shapes()
        for op in ops:
            if op.name not in _TAKE_STORAGE and not is_encoded_view(op):
                _slice_operands(op, shapes)
        for set_op in SetEncodingOp.all_in(module):
            set_op.op.operands[0] = _write_padded(set_op, shapes)
        for value in encoded:
            retype(value, storage_type(value.type))
        for op in find_ops(module, SET_ENCODING, UNSET_ENCODING, PACKED):
            replace_op(op, op.operands[0])
        erase_dead_ops(module)


def _check(op: ir.Operation) -> None:
    arguments = [value for region in op.regions for block in region for value in block.arguments]
    passed_on = op.operands if op.name.endswith((".return", ".yield", ".call")) else []
    for value in arguments if op.name == "flow.return" else [*arguments, *passed_on]:
        if encoding_of(value.type):
            raise error_at(op, f"{value.type} crosses {op.name}; unset its encoding first")
    for value in op.results:
        if (encoding := encoding_of(value.type)) and not encoding.is_resolved:
            raise error_at(op, f"{value.type} is not resolved; run --kpad-resolve-encodings first")


def _slice_operands(op: ir.Operation, shapes: Shapes) -> None:
    """Gives a reader the part of the storage that it may see."""
    numbers = [number for number, value in enumerate(op.operands) if encoding_of(value.type)]
    contraction = as_contraction(op) if numbers else None
    sums_zeros = contraction is not None and shared_zeros(contraction) is not None
    for number in numbers:
        value = op.operands[number]
        layout, shape = layout_of(value.type), value.type.shape
        if layout.panel:
            raise error_at(op, "only kpad's kernels read panels; run --kpad-generate-kernels first")
        visible = encoded_type(
            value.type, None, layout.summed_shape(shape) if sums_zeros else shape
        )
        if visible != storage_type(value.type):
            window = _corner(visible, _dynamic_sizes(value, op, shapes))
            with ir.InsertionPoint(op), op.location:
                op.operands[number] = tensor.ExtractSliceOp(visible, value, *window).result


def _write_padded(set_op: SetEncodingOp, shapes: Shapes) -> ir.Value:
    op, source, layout = set_op.op, set_op.source, set_op.encoding.layout
    if layout.panel:
        raise error_at(op, "panels are for constants; run --kpad-pack-constants first")
    storage, region = storage_type(set_op.result.type), enclosing_region(op)
    sizes = _dynamic_sizes(source, op, shapes)
    with ir.InsertionPoint(op), op.location:
        if region is not None and not is_inside(source, region):
            source = linalg.copy(source, outs=[create_empty(source.type, sizes)])
        if not layout.zeros:
            buffer = create_empty(storage, sizes)
        elif region is None or not any(map(is_reduction, region_ops(region))):
            return _pad_with_zeros(source, storage, layout.k_dims[-1], layout.zeros + layout.gap)
        else:
            # IREE cannot always pad after a reduction in one dispatch, so a fill comes first.
            with ir.InsertionPoint(region):
                buffer = linalg.fill(_zero(storage), outs=[create_empty(storage, sizes)])
        return tensor.InsertSliceOp(source, buffer, *_corner(source.type, sizes)).result


def _pad_with_zeros(source: ir.Value, storage: ir.Type, axis: int, count: int) -> ir.Value:
    zero, high = _zero(storage), [count * (dim == axis) for dim in range(storage.rank)]
    pad = tensor.PadOp(storage, source, [], [], [0] * storage.rank, high)
    with ir.InsertionPoint(pad.region.blocks.append(*[ir.IndexType.get()] * storage.rank)):
        tensor.YieldOp(zero)
    return pad.result


def _zero(tensor_type: ir.Type) -> ir.Value:
    element = tensor_type.element_type
    return arith.constant(element, 0.0 if isinstance(element, ir.FloatType) else 0)


def _dynamic_sizes(value: ir.Value, user: ir.Operation, shapes: Shapes) -> list[ir.Value]:
    with ir.InsertionPoint(enclosing_region(user) or user), user.location:
        return shapes.emit_dynamic(value)


def _corner(tensor_type: ir.Type, dynamic_sizes: list[ir.Value]) -> tuple[list[object], ...]:
    """The offsets, sizes and strides, dynamic and then static, of a slice at the origin."""
    rank = tensor_type.rank
    return [], list(dynamic_sizes), [], [0] * rank, tensor_type.shape, [1] * rank
