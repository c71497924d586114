"""Looks ahead in an attention, to prefetch operands and to skip the keys that a mask hides."""

from collections.abc import Callable

from iree.compiler.dialects import vector

from kpad.base.symbolic import Dim, stride_along, substitute, symbols_of
from kpad.encodings.attention.op import Mask, Operand
from kpad.kernels.core.attention_indexing import Query
from kpad.kernels.core.builder import SCALAR, Lanes, Values
from kpad.kernels.cpu.scratch import CACHE_LINE


def prefetch(query: Query, operand: Operand, key: Dim, size: int) -> None:
    """Fetches one query, key or value of `size` features, which need not exist."""
    for binding, address in query.evaluator.reads(operand.value, query.position(operand, key)):
        for offset in range(0, size, CACHE_LINE // binding.buffer.element_bytes):
            binding.buffer.prefetch(address + offset)


def prefetch_bias(query: Query, first_key: Dim, keys: int) -> None:
    """Fetches the row's part of each mask or bias that has a row for every query."""
    evaluator, key = query.evaluator, query.evaluator.b.probe()
    rows = symbols_of(*(query.indices[dim] for dim in query.attention.dims("query")))
    inputs = query.attention.inputs
    reads = (read for x in inputs for read in evaluator.reads(x.value, query.position(x, key)))
    for binding, at in reads:
        if stride_along(at, str(key)) == 1 and rows & symbols_of(at):
            first = substitute(at, {str(key): first_key})
            line = CACHE_LINE // binding.buffer.element_bytes
            for offset in range(0, keys + 1, line):
                binding.buffer.prefetch(first + offset)


def keys_in_sight(
    query: Callable[[Dim], Query], rows: Dim, mask: Mask | None, first_key: Dim, keys: Dim
) -> Dim:
    """Counts a block's keys up to the last vector of them that any of so many queries sees."""
    if mask is None:
        return keys
    last = query(rows - 1)
    b, width = last.evaluator.b, last.evaluator.width

    def step(start: Dim, lanes: Lanes, carried: Values) -> Values:
        def look(row: Dim, so_far: Values) -> Values:
            return [b.apply("arith.ori", *so_far, query(row).sees(mask, first_key + start, lanes))]

        [seen] = b.fold(rows - 1, [last.sees(mask, first_key + start, lanes)], look)
        any_seen = vector.reduction(b.bool_type, vector.CombiningKind.OR, seen)
        return [b.select(any_seen, b.index(start + lanes.count), carried[0])]

    def search() -> Values:
        return b.fold_vectors(keys, width, [b.index(0)], step)

    # Under a causal mask, one look settles most blocks.
    is_hidden = b.apply("arith.xori", last.sees(mask, first_key + keys - 1, SCALAR), 1)
    return b.name(b.choose(is_hidden, search, [b.index(keys)])[0])
