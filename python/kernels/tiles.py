"""The register tile that every contraction is built from."""

from collections.abc import Callable

from iree.compiler import ir

from kpad.kernels.builder import Builder, Values
from kpad.kernels.machine import MACHINES
from kpad.symbolic import Dim

_FMAS_PER_ITERATION = 48  # enough to hide the loop's own instructions


def free_registers(b: Builder, lanes: int) -> None:
    """Otherwise LLVM keeps an epilogue's constants in registers, and spills a tile's sums."""
    attributes = {
        "asm_string": ir.StringAttr.get(""),
        "constraints": ir.StringAttr.get(MACHINES[lanes].vector_clobbers),
        "has_side_effects": ir.UnitAttr.get(),
    }
    ir.Operation.create("llvm.inline_asm", attributes=attributes)


def unrolling(tile_size: int) -> int:
    return 2 if tile_size * 2 >= _FMAS_PER_ITERATION else 4


def multiply_add(
    b: Builder,
    sums: Values,
    vectors: int,
    depth: Dim,
    left: Callable[[int, Dim], ir.Value],
    right: Callable[[Dim, int], ir.Value],
    ahead: Callable[[Dim], None] = lambda group: None,
) -> Values:
    """Adds `left(row, k) * right(k, vector)` over k to `sums`, which are row-major.

    `ahead` runs before each unrolled group of steps, to prefetch.
    """
    unrolled = unrolling(len(sums))

    def step(k: Dim, carried: Values) -> Values:
        columns = [right(k, vector) for vector in range(vectors)]
        updated = []
        for row in range(len(carried) // vectors):
            factor = b.splat(left(row, k), columns[0].type.shape[0])
            updated += [b.fma(factor, x, carried[len(updated) + n]) for n, x in enumerate(columns)]
        return updated

    def group(number: Dim, carried: Values) -> Values:
        ahead(number)
        for offset in range(unrolled):
            carried = step(number * unrolled + offset, carried)
        return carried

    groups = b.let(depth // unrolled)
    return b.fold(depth, b.fold(groups, sums, group), step, groups * unrolled)
