import math
from dataclasses import dataclass

from iree.compiler import ir
from iree.compiler.dialects import arith, flow, linalg, tensor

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
    producer,
    replace_op,
)
from kpad.ir.regions import dissolve, enclosing_region, is_inside, region_ops
from kpad.ir.shapes import Shapes
from kpad.passes.access import is_reduction
from kpad.passes.base import Compilation, Pass
from kpad.passes.encoded_values import is_encoded_view, retype, shared_zeros
from kpad.passes.junctions import Junctions, values_at
from kpad.passes.notes import erase_notes

_DISPATCH = "flow.dispatch"


@dataclass(frozen=True)
class MaterializeEncodings(Pass):
    """Replaces resolved encodings by larger plain tensors, with pads and slices where IREE
    generates the kernel. Regions that have no padding left are handed back to IREE.

    With `poison`, padded buffers start out as NaN, so that a read of unwritten padding shows.
    """

    name = "kpad-materialize-encodings"

    poison: bool = False

    def run(self, module: ir.Operation, compilation: Compilation) -> None:
        erase_dead_ops(module)
        for region in find_ops(module, REGION):
            if not any(encoding_of(v.type) for op in find_ops(region) for v in op.operands):
                dissolve(region)
        ops, junctions = find_ops(module), Junctions(module)
        _check(ops, junctions)
        for op in ops:
            erase_notes(op)
            takes_storage = op.name in (_DISPATCH, "flow.return") or is_encoded_view(op)
            if not takes_storage:
                _slice_operands(op, junctions)
        encoded = [value for op in ops for value in op.results if encoding_of(value.type)]
        encoded += [v for v in junctions.giving if encoding_of(v.type) and not producer(v)]
        crossed = [j for j in junctions.all if encoding_of(values_at(j)[0].type)]
        for set_op in SetEncodingOp.all_in(module):
            set_op.op.operands[0] = _write_padded(set_op, self.poison)
        padded_by_kernels = [op for value in encoded if (op := producer(value, _DISPATCH))]
        for value in encoded:
            retype(value, storage_type(value.type))
        for op in find_ops(module, SET_ENCODING, UNSET_ENCODING, PACKED):
            replace_op(op, op.operands[0])
        for junction in crossed:
            junction.declare(values_at(junction)[0].type)
        for dispatch in padded_by_kernels if self.poison else []:
            _start_from_poison(dispatch)
        erase_dead_ops(module)


def _check(ops: list[ir.Operation], junctions: Junctions) -> None:
    for junction in junctions.all:
        if junction.is_open and encoding_of(kind := values_at(junction)[0].type):
            message = f"a caller would see {kind}; run --kpad-settle-encodings first"
            raise error_at(junction.op, message)
    for op in ops:
        for value in op.results:
            if (encoding := encoding_of(value.type)) and not encoding.is_resolved:
                message = f"{value.type} is not resolved; run --kpad-resolve-encodings first"
                raise error_at(op, message)
            known = op.name in (REGION, _DISPATCH, SET_ENCODING, PACKED, "tensor.empty")
            if encoding and not (known or is_encoded_view(op) or value in junctions.giving):
                raise error_at(op, f"{op.name} cannot give {value.type}; use {SET_ENCODING}")


def _slice_operands(op: ir.Operation, junctions: Junctions) -> None:
    """Gives a reader the part of the storage that it may see."""
    numbers = [number for number, value in enumerate(op.operands) if encoding_of(value.type)]
    numbers = [number for number in numbers if (op, number) not in junctions.taking]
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
            window = _corner(visible, _dynamic_sizes(value, op))
            with ir.InsertionPoint(op), op.location:
                op.operands[number] = tensor.ExtractSliceOp(visible, value, *window).result


def _write_padded(set_op: SetEncodingOp, poison: bool) -> ir.Value:
    op, source, layout = set_op.op, set_op.source, set_op.encoding.layout
    if layout.panel:
        raise error_at(op, "panels are for constants; run --kpad-pack-constants first")
    storage, region = storage_type(set_op.result.type), enclosing_region(op)
    sizes = _dynamic_sizes(source, op)
    with ir.InsertionPoint(op), op.location:
        if region is not None and not is_inside(source, region):
            source = linalg.copy(source, outs=[create_empty(source.type, sizes)])
        if not layout.zeros and poison:
            with ir.InsertionPoint(region or op):
                buffer = _poison(storage, sizes)
        elif not layout.zeros:
            buffer = create_empty(storage, sizes)
        elif region is None or not any(map(is_reduction, region_ops(region))):
            return _pad_with_zeros(source, storage, layout.k_dims[-1], layout.zeros + layout.gap)
        else:
            # IREE cannot always pad after a reduction in one dispatch, so a fill comes first.
            with ir.InsertionPoint(region):
                buffer = linalg.fill(_zero(storage), outs=[create_empty(storage, sizes)])
        return tensor.InsertSliceOp(source, buffer, *_corner(source.type, sizes)).result


def _poison(storage: ir.Type, sizes: list[ir.Value]) -> ir.Value:
    element = storage.element_type
    value = arith.constant(element, math.nan if isinstance(element, ir.FloatType) else -1)
    return linalg.fill(value, outs=[create_empty(storage, sizes)])


def _start_from_poison(dispatch: ir.Operation) -> None:
    """Ties the result to one more operand, whose binding then takes the place of the result's."""
    view, kind = dispatch.opview, dispatch.result.type
    sizes = list(view.result_dims)
    with ir.InsertionPoint(dispatch), dispatch.location:
        tied = flow.DispatchOp(
            [kind],
            view.workload,
            view.entry_points,
            [*view.arguments, _poison(kind, sizes)],
            [*view.argument_dims, *sizes],
            sizes,
            tied_operands=ir.ArrayAttr.get(
                [ir.IntegerAttr.get(ir.IndexType.get(), len(view.arguments))]
            ),
        )
    replace_op(dispatch, *tied.results)


def _pad_with_zeros(source: ir.Value, storage: ir.Type, axis: int, count: int) -> ir.Value:
    zero, high = _zero(storage), [count * (dim == axis) for dim in range(storage.rank)]
    pad = tensor.PadOp(storage, source, [], [], [0] * storage.rank, high)
    with ir.InsertionPoint(pad.region.blocks.append(*[ir.IndexType.get()] * storage.rank)):
        tensor.YieldOp(zero)
    return pad.result


def _zero(tensor_type: ir.Type) -> ir.Value:
    element = tensor_type.element_type
    return arith.constant(element, 0.0 if isinstance(element, ir.FloatType) else 0)


def _dynamic_sizes(value: ir.Value, user: ir.Operation) -> list[ir.Value]:
    with ir.InsertionPoint(enclosing_region(user) or user), user.location:
        return Shapes().emit_dynamic(value)


def _corner(tensor_type: ir.Type, dynamic_sizes: list[ir.Value]) -> tuple[list[object], ...]:
    """The offsets, sizes and strides, dynamic and then static, of a slice at the origin."""
    rank = tensor_type.rank
    return [], list(dynamic_sizes), [], [0] * rank, tensor_type.shape, [1] * rank
