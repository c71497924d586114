"""Marks an op whose neighbouring elements share work, so that they are computed together."""

from collections.abc import Sequence

from iree.compiler import ir

_ATTRIBUTE = "kpad.tile"


def set_tile(value: ir.Value, sides: Sequence[int]) -> None:
    """The producer of the op's first operand does the shared work, and is fused with it."""
    value.owner.attributes[_ATTRIBUTE] = ir.DenseI64ArrayAttr.get(list(sides))


def tile_of(op: ir.Operation) -> list[int] | None:
    return list(op.attributes[_ATTRIBUTE]) if _ATTRIBUTE in op.attributes else None
