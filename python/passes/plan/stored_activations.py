"""Makes activations arrive narrow, quantized or paired: from their producer, where it can."""

from collections.abc import Mapping
from dataclasses import replace
from math import lcm

from iree.compiler import ir

from kpad.analysis.contraction import as_contraction, contractions_in, roles_of
from kpad.analysis.indexing import RELABELS, any_position, follow, is_view, replaced
from kpad.analysis.regions import (
    copy_into_region,
    enclosing_region,
    is_inside,
    region_ops,
    region_value,
)
from kpad.analysis.shapes import Shapes
from kpad.analysis.structured import Structured, as_structured, loop_symbol
from kpad.analysis.window import windows_in
from kpad.base.symbolic import stride_along, symbol
from kpad.encodings import Layout, ResolvedMatmulK, SetEncodingOp, UnsetEncodingOp, encoding_of
from kpad.encodings.attention.op import attention_in
from kpad.encodings.formats import Format, RotatedRows
from kpad.encodings.kernel_tag import KernelTag, set_tag, tag_of
from kpad.ir.ops import REGION, RESHAPES, producer, users
from kpad.ir.tiling import tile_of
from kpad.ir.value_types import DYNAMIC
from kpad.passes.encoding.encoded_values import Extent, find_extents, is_fused
from kpad.passes.notes import set_note

# A contraction's result and an operand's number. An op's own hash changes when it is edited.
Reader = tuple[ir.Value, int]

_WIDEST_BLOCK = 384  # in columns, that a matmul is given so that it writes whole records


def can_store_activations(contraction: Structured, lhs: int) -> bool:
    """Whether the operand comes from outside the region with a static k as its last dim."""
    value, region = contraction.inputs[lhs], enclosing_region(contraction.op)
    assert region is not None
    is_last = contraction.maps[lhs][-1] == loop_symbol(contraction.reductions[-1])
    if (
        not is_last
        or value.type.shape[-1] == DYNAMIC
        or not isinstance(value.type.element_type, ir.F32Type)
    ):
        return False
    return all(op.name != "linalg.fill" for op in _ops_behind(value, region))


def store_activations(module: ir.Operation, wanted: Mapping[Reader, Layout]) -> None:
    left = dict(wanted)
    for extent in find_extents(module) if wanted else []:
        readers = [(reader.op.result, number) for reader, number in extent.contractions]
        layouts = {left.get(reader) for reader in readers}
        if len(layouts) == 1 and (layout := layouts.pop()) and _prepare_producer(extent, layout):
            extent.reencode(ResolvedMatmulK(layout))
            extent.note(f"its producer writes it as {layout.storage}")
            for reader in readers:
                del left[reader]
    copies: dict[tuple[ir.Value, Layout, ir.Block], ir.Value] = {}
    for (result, number), layout in left.items():
        op = result.owner.operation
        region, value = enclosing_region(op), op.operands[number]
        assert region is not None
        if (key := (value, layout, region.block)) not in copies:
            copies[key] = convert_before(region, value, layout)
        op.operands[number] = copies[key]
        set_note(op, number, f"a dispatch of its own converts it to {layout.storage}")


def _ops_behind(value: ir.Value, region: ir.Operation) -> list[ir.Operation]:
    """The region's views that lead to `value`, with their own inits, in order."""
    needed, ops = {value}, []
    for op in reversed(region_ops(region)):
        if needed.intersection(op.results):
            needed.update(op.operands)
            ops.append(op)
    return ops[::-1]


def convert_before(region: ir.Operation, value: ir.Value, layout: Layout) -> ir.Value:
    tag, ops = tag_of(region), _ops_behind(value, region)
    assert tag is not None
    copies: dict[ir.Value, ir.Value] = {}
    with ir.InsertionPoint(region) as before, region.location:
        for op in ops:
            copy = op.clone(ip=before).operation
            for number, operand in enumerate(copy.operands):
                copy.operands[number] = copies.get(operand, operand)
            copies[op.result] = copy.result
        made = list(copies.values())
        made_from = copies.get(value, value)
        if encoding_of(value.type):
            made.append(made_from := UnsetEncodingOp.create(made_from).result)
        encoding = ResolvedMatmulK(replace(layout, k_dims=layout.k_dims or (value.type.rank - 1,)))
        made.append(SetEncodingOp.create(made_from, encoding).result)
    conversion = copy_into_region([op for v in made if (op := producer(v))], Shapes())
    set_tag(conversion, tag.for_rows())
    return conversion.result


def _prepare_producer(extent: Extent, layout: Layout) -> bool:
    """Says whether the producer can write the layout. A matmul's blocks may be widened for that."""
    writer = writer_of(extent, layout.format)
    if writer is None or (tag := tag_of(writer)) is None:
        return False
    width = tag.block_panels * tag.panel
    if tag.name != "matmul" or width % layout.k_unit == 0:
        return True
    panels = lcm(tag.panel, layout.k_unit) // tag.panel
    if not isinstance(layout.format, RotatedRows) or panels * tag.panel > _WIDEST_BLOCK:
        return False
    panels *= max(1, tag.block_panels // panels)
    depth = min(tag.block_depth, 2 * tag.block_depth * tag.block_panels // panels)
    set_tag(writer, replace(tag, block_panels=panels, block_depth=max(depth, 1)))
    return True


def writer_of(extent: Extent, format: Format) -> ir.Operation | None:
    """Returns the region that produces an operand, if it can write it in a format.

    The operand's other readers must be able to read that. A matmul also needs blocks that are
    as wide as whole records.
    """
    if extent.junctions or len(extent.sets) != 1 or not is_fused(extent.sets[0]):
        return None
    products = [(reader.op, number) for reader, number in extent.contractions]
    others = [op for op, number in extent.readers if (op, number) not in products]
    if others and not (format.is_lossless and all(map(reads_elements, others))):
        return None
    for value in extent.values:
        encoding, op = encoding_of(value.type), producer(value)
        if (
            not encoding
            or encoding.is_resolved
            or encoding.reduction_dims != (value.type.rank - 1,)
            or value.type.shape[-1] == DYNAMIC
        ):
            return None
        if op is not None and op.name not in (REGION, *RELABELS, *RESHAPES):
            return None
    region = enclosing_region(extent.sets[0].op)
    if region is None or (tag := tag_of(region)) is None:
        return None
    return region if format.k_unit == 1 or writes_whole_groups(region, tag, format.k_unit) else None


def reads_elements(op: ir.Operation) -> bool:
    """Whether a kernel asks its evaluator for the op's operand, which can widen any format."""
    tag = tag_of(enclosing_region(op))
    if op.name == "tensor.dim":
        return True
    if tag is None or tag.name not in ("rows", "matmul"):
        return False
    if is_view(op):
        return all(map(reads_elements, users(op.result)))
    return as_structured(op) is not None and as_contraction(op) is None


def writes_whole_groups(region: ir.Operation, tag: KernelTag, group: int) -> bool:
    """Whether the kernel writes each group's elements one after another."""
    shapes, result = Shapes(), region_value(region)
    walked, axis = result, -1  # the kernel walks along this axis of that value
    while (op := producer(walked, *RELABELS, *RESHAPES)) and is_inside(op.operands[0], region):
        walked = op.operands[0]
    if tag.name == "rows":
        last = as_structured(producer(walked))
        if any(map(tile_of, region_ops(region))) or (last and last.is_transpose):
            return False
    elif tag.name == "window":
        walked = windows_in(region)[0].op.op.result
    elif attention := attention_in(region, shapes):
        if attention.features == 1:
            return False
        walked, [axis] = attention.op.result, attention.dims("feature")
    else:
        [contraction] = contractions_in(region)
        roles, walked = roles_of(contraction, shapes), contraction.op.result
        if roles is None or contraction.maps[-1][-1] != loop_symbol(roles.column):
            return False
    shape = shapes.of(walked)
    axis %= len(shape)
    position = replaced(any_position(shape, "g"), axis, symbol("k", shape[axis]))
    *rows, k = follow(region_ops(region), walked, position, shapes)[result]
    in_order = stride_along(k, "k") == 1 and all(stride_along(row, "k") == 0 for row in rows)
    return in_order and (shape[axis] % group == 0 or shape[axis] == shapes.of(result)[-1])
