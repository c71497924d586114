"""What the IR says about a weight, so that no pass has to read its values to find out.

A constant's `kpad.weight` gives a format that holds it exactly, and an identity if it is tied.
`kpad.head` marks a contraction as a model's output head, and `kpad.exact` one that no precision
rounds. `kpad.searched` marks a module whose undeclared weights have been searched. They go when the
constants are packed, but for `kpad.exact`, which the matmul kernel reads.
"""

from dataclasses import dataclass, replace

from iree.compiler import ir

from kpad.encodings.formats import PLAIN, Format, find_format
from kpad.ir.locations import error_at
from kpad.ir.ops import producer

WEIGHT, HEAD, EXACT, SEARCHED = "kpad.weight", "kpad.head", "kpad.exact", "kpad.searched"


@dataclass(frozen=True)
class Declaration:
    format: Format = PLAIN
    k_dim: int = 0  # the dim along which the format's records run, if they hold several steps
    identity: str = ""  # weights that share one have the same values
    is_transposed: bool = False  # against the others of that identity

    def holds_along(self, k_dims: tuple[int, ...]) -> bool:
        """Whether a layout with these k dims can have the format."""
        return self.format.k_unit == 1 or k_dims == (self.k_dim,)


def declaration_of(constant: ir.Value) -> Declaration:
    op, own = producer(constant), Declaration()
    if op is None or WEIGHT not in op.attributes:
        return own
    try:
        entries = {entry.name: entry.attr for entry in ir.DictAttr(op.attributes[WEIGHT])}
        if "format" in entries:
            own = replace(own, format=find_format(ir.StringAttr(entries.pop("format")).value))
        if "k_dim" in entries:
            own = replace(own, k_dim=ir.IntegerAttr(entries.pop("k_dim")).value)
        if "identity" in entries:
            own = replace(own, identity=ir.StringAttr(entries.pop("identity")).value)
        own = replace(own, is_transposed=entries.pop("transposed", None) is not None)
        if entries:
            raise ValueError(f"unknown field '{next(iter(entries))}'")
        if not 0 <= own.k_dim < max(constant.type.rank, 1):
            raise ValueError(f"k_dim = {own.k_dim} is out of range for {constant.type}")
        if own.format.holds not in ("", str(constant.type.element_type)):
            raise ValueError(f"{own.format.name} is for tensors of {own.format.holds}")
    except (ValueError, AttributeError) as problem:
        raise error_at(op, f"{WEIGHT} is malformed: {problem}") from None
    return own


def declare(constant: ir.Value, declaration: Declaration) -> None:
    entries: dict[str, ir.Attribute] = {}
    if declaration.format != PLAIN:
        entries["format"] = ir.StringAttr.get(declaration.format.name)
    if declaration.format.k_unit > 1:
        entries["k_dim"] = ir.IntegerAttr.get(ir.IntegerType.get_signless(64), declaration.k_dim)
    if declaration.identity:
        entries["identity"] = ir.StringAttr.get(declaration.identity)
    if declaration.is_transposed:
        entries["transposed"] = ir.UnitAttr.get()
    if entries:
        constant.owner.attributes[WEIGHT] = ir.DictAttr.get(entries)


def are_tied(first: ir.Value, second: ir.Value) -> bool:
    identity = declaration_of(first).identity
    return first == second or (identity != "" and identity == declaration_of(second).identity)


def tie(first: ir.Value, second: ir.Value, is_transposed: bool, new_identity: str) -> None:
    """Declares that the second matrix equals the first, or its transpose."""
    known = declaration_of(first)
    identity, flipped = known.identity or new_identity, known.is_transposed != is_transposed
    declare(first, replace(known, identity=identity))
    declare(second, replace(declaration_of(second), identity=identity, is_transposed=flipped))


def is_head(contraction: ir.Operation) -> bool:
    """Nothing averages out the errors of such a product, so it is rounded less than the others."""
    return HEAD in contraction.attributes


def declare_head(contraction: ir.Operation) -> None:
    contraction.attributes[HEAD] = ir.UnitAttr.get()


def is_exact(contraction: ir.Operation) -> bool:
    return EXACT in contraction.attributes


def declare_exact(contraction: ir.Operation) -> None:
    contraction.attributes[EXACT] = ir.UnitAttr.get()


def erase_declarations(op: ir.Operation) -> None:
    for name in (WEIGHT, HEAD, SEARCHED):
        if name in op.attributes:
            del op.attributes[name]
