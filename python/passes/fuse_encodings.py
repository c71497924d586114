from dataclasses import dataclass

from iree.compiler import ir

from kpad.encodings import SetEncodingOp
from kpad.ir.ops import (
    REGION,
    RESHAPES,
    SET_ENCODING,
    erase_dead_ops,
    init_of,
    producer,
    users,
)
from kpad.ir.regions import append_to_region, copy_into_region, enclosing_region, with_result_dims
from kpad.ir.shapes import Shapes
from kpad.ir.structured import as_structured
from kpad.passes.base import Compilation, Pass
from kpad.passes.encoded_values import is_encoded_view, unset_for
from kpad.symbolic import symbols_of


@dataclass(frozen=True)
class FuseEncodings(Pass):
    """Moves encodings into their producers' dispatch regions, which then write the padding."""

    name = "kpad-fuse-encodings"

    def run(self, module: ir.Operation, compilation: Compilation) -> None:
        merged: set[ir.Operation] = set()
        for set_op in SetEncodingOp.all_in(module):
            if set_op.op in merged or enclosing_region(set_op.op) is not None:
                continue
            twins = [op for op in users(set_op.source) if _is_twin(op, set_op)]
            if _has_producer(set_op.source):
                if blocker := _needs_plain_storage(set_op.source, twins):
                    message = f"the encoding is not fused: {blocker.name} needs the plain tensor"
                    compilation.remark(set_op.op, message)
                elif region := _region_writing(set_op.source):
                    merged.update(twins)
                    _fuse(set_op, twins, region)
        erase_dead_ops(module)


def _is_twin(op: ir.Operation, set_op: SetEncodingOp) -> bool:
    return bool(op.name == SET_ENCODING and op.result.type == set_op.result.type)


def _reshapes_above(value: ir.Value) -> list[ir.Operation]:
    """In program order, the reshapes that lead to `value` and serve nothing else."""
    reshapes: list[ir.Operation] = []
    while (op := producer(value, *RESHAPES)) and len(users(op.operands[0])) == 1:
        reshapes.insert(0, op)
        value = op.operands[0]
    return reshapes


def _has_producer(value: ir.Value) -> bool:
    reshapes = _reshapes_above(value)
    op = producer(reshapes[0].operands[0] if reshapes else value)
    if op is None or op.name == REGION:
        return op is not None and (not reshapes or len(op.results) == 1)
    structured = as_structured(op)
    return structured is not None and not structured.reductions and not structured.reads_init


def _needs_plain_storage(value: ir.Value, twins: list[ir.Operation]) -> ir.Operation | None:
    """A user that could not read the padded buffer in place, so that fusing would cost a copy."""
    for op in users(value):
        if op in twins:
            continue
        readers = users(op.result) if op.name == SET_ENCODING else [op]
        for reader in readers:
            computes = reader.name.startswith("linalg.") and not is_encoded_view(reader)
            if enclosing_region(reader) is None and not computes:
                return reader
    return None


def _region_writing(value: ir.Value) -> ir.Operation | None:
    """Wraps an elementwise producer in a region, and takes reshapes in between into it."""
    reshapes, shapes = _reshapes_above(value), Shapes()
    written = reshapes[0].operands[0] if reshapes else value
    op = producer(written)
    assert op is not None
    needed = symbols_of(*(size for reshape in reshapes for size in shapes.of(reshape.result)))
    if not needed <= symbols_of(*shapes.of(written)):
        return None  # a size that may not be known yet when the producer runs
    region = op
    if op.name != REGION:
        empty = producer(init_of(op), "tensor.empty")
        region = copy_into_region([empty, op] if empty else [op], shapes)
    for reshape in reshapes:
        with ir.InsertionPoint(region), reshape.location:
            dims = shapes.emit_dynamic(reshape.result)
        for number in range(1, len(reshape.operands)):
            reshape.operands[number] = dims[number - 1]
        append_to_region(region, 0, reshape)
    return with_result_dims(region, dims) if reshapes else region


def _fuse(set_op: SetEncodingOp, twins: list[ir.Operation], region: ir.Operation) -> None:
    result = set_op.source
    others = [(use.owner.operation, use.operand_number) for use in result.uses]
    others = [(user, number) for user, number in others if user not in twins]
    append_to_region(region, ir.OpResult(result).result_number, set_op.op)
    for twin in twins:
        if twin != set_op.op:
            twin.result.replace_all_uses_with(result)
            twin.operands[0] = set_op.source
            twin.move_before(set_op.op)
    for user, number in others:
        unset_for(user, number)
