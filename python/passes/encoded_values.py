"""An encoding's extent: from where it is set, through views, to the ops that read it."""

from collections.abc import Iterator

from iree.compiler import ir

from kpad.encodings import Encoding, SetEncodingOp, UnsetEncodingOp, encoded_type, encoding_of
from kpad.encodings.registry import layout_of
from kpad.ir.indexing import is_view
from kpad.ir.ops import (
    EXPAND,
    REGION,
    UNSET_ENCODING,
    create_empty,
    init_of,
    producer,
    replace_op,
    set_init,
    users,
)
from kpad.ir.regions import enclosing_region
from kpad.ir.shapes import Shapes
from kpad.ir.structured import Structured, plain_loop


def is_encoded_view(op: ir.Operation) -> bool:
    return is_view(op) and all(encoding_of(v.type) for v in (op.operands[0], op.result))


def is_fused(set_op: SetEncodingOp) -> bool:
    """Whether a dispatch writes its result."""
    return any(map(_is_region_return, users(set_op.result)))


def encoded_extent(value: ir.Value) -> list[ir.Value]:
    """`value`, and every encoded value that is the same storage or a view of it."""
    extent = [value]
    for member in extent:
        for use in member.uses:
            user = use.owner.operation
            if _is_region_return(user):
                extent.append(user.parent.results[use.operand_number])
            elif use.operand_number == 0 and is_encoded_view(user):
                extent.append(user.result)
    return extent


def readers_of(value: ir.Value) -> Iterator[tuple[ir.Operation, int]]:
    """The ops at the ends of the extent, each with its operand's number."""
    for member in encoded_extent(value):
        for use in list(member.uses):
            user = use.owner.operation
            if not _is_region_return(user) and not is_encoded_view(user):
                yield user, use.operand_number


def retype(value: ir.Value, new_type: ir.Type) -> None:
    """Changes the encoding or the static sizes of a value, and whatever repeats them."""
    op = producer(value)
    if op is not None and op.name.startswith("linalg."):
        empty = producer(init_of(op), "tensor.empty")
        with ir.InsertionPoint(op), op.location:
            sizes = empty.operands if empty else Shapes().emit_dynamic(value)
            set_init(op, create_empty(new_type, sizes))
    if op is not None and op.name == EXPAND:
        op.attributes["static_output_shape"] = ir.DenseI64ArrayAttr.get(new_type.shape)
    value.set_type(new_type)


def reencode(value: ir.Value, encoding: Encoding) -> None:
    """Gives the whole extent an encoding, in each member's own dims."""
    for member in encoded_extent(value):
        old = encoding_of(member.type)
        assert old is not None
        retype(member, encoded_type(member.type, encoding.with_reduction_dims(old.reduction_dims)))


def drop(set_op: SetEncodingOp) -> None:
    """Removes an encoding, so that its readers take the plain tensor."""
    unsets = [op for op, _ in readers_of(set_op.result) if op.name == UNSET_ENCODING]
    for member in encoded_extent(set_op.result):
        retype(member, encoded_type(member.type, None))
    for op in (*unsets, set_op.op):
        replace_op(op, op.operands[0])


def hoist(set_op: SetEncodingOp) -> None:
    """Moves an encoding of a value from outside its dispatch region to before that region."""
    region = enclosing_region(set_op.op)
    source = set_op.source.owner
    source = source.owner.operation if isinstance(source, ir.Block) else source.operation
    if region is not None and not is_fused(set_op) and enclosing_region(source) is None:
        if source != region:
            set_op.op.move_before(region)


def unset_for(user: ir.Operation, number: int) -> None:
    """Lets a reader that wants a plain tensor read an encoded one in place."""
    with ir.InsertionPoint(user), user.location:
        user.operands[number] = UnsetEncodingOp.create(user.operands[number]).result


def shared_zeros(contraction: Structured) -> tuple[int, int] | None:
    """(loop, count) if both operands end one k loop in as many zeros: NaN times 0 is NaN."""
    found = set()
    for operand, indices in zip(contraction.inputs, contraction.maps, strict=False):
        layout = layout_of(operand.type)
        loop = plain_loop(indices[layout.k_dims[-1]]) if layout.zeros else None
        found.add(None if loop is None else (loop, layout.zeros))
    return found.pop() if len(found) == 1 else None


def _is_region_return(op: ir.Operation) -> bool:
    return bool(op.name == "flow.return" and op.parent.name == REGION)
