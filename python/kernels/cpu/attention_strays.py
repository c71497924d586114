"""Finds each query's *stray*: a last visible key that hidden ones part from its other keys.

A token of a batch has one, since its own key lies after those of all the sequences. The kernel
takes a stray as if it came straight after the others, so that the gap changes no rounding.
"""

from dataclasses import dataclass

from kpad.analysis.structured import loop_symbol
from kpad.base.symbolic import Dim, ceildiv, maximum, minimum
from kpad.encodings.attention.op import Attention, Mask
from kpad.kernels.core.attention_indexing import Query
from kpad.kernels.core.builder import SCALAR, Builder, Condition, Values
from kpad.kernels.core.evaluator import Evaluator
from kpad.kernels.core.memory import Buffer
from kpad.kernels.cpu.attention_lookahead import keys_in_sight

_SEARCHED_TOGETHER = 128  # keys


@dataclass(frozen=True)
class KeyRun:
    """So many keys from `first` on. The last of them lies `gap` keys further than it would."""

    first: Dim
    count: Dim
    gap: Dim = 0

    def key(self, b: Builder, number: Dim) -> Dim:
        if self.gap == 0:
            return self.first + number
        is_last = b.let(maximum(number + 2 - self.count, 0))
        return self.first + b.let(number + is_last * self.gap)


@dataclass(frozen=True)
class Strays:
    found: Buffer  # for each query: where its keys would stop without the gap, and the gap
    are_absent: Condition

    def stop_and_gap(self, query: Dim) -> tuple[Dim, Dim]:
        b = self.found.b
        stop, gap = (b.index_cast(self.found.load(2 * query + n), b.index_type) for n in (0, 1))
        return b.name(stop), b.name(gap)


def find_strays(evaluator: Evaluator, attention: Attention, most_queries: int) -> Strays | None:
    """They are sought once for all heads, so only under a mask that the heads share."""
    b, mask = evaluator.b, attention.mask
    if mask is None or mask.operand.varies_with(*map(loop_symbol, attention.head_dims)):
        return None
    found = Buffer.scratch(b, 2 * most_queries, b.i64)
    head = Query(evaluator, attention, dict.fromkeys(attention.head_dims, 0))

    def find(number: Dim, gaps: Values) -> Values:
        query = head.moved(dict.fromkeys(attention.dims("query"), number))
        stop = _stop_of_sight(query, mask, attention.keys)
        others = _stop_of_sight(query, mask, b.let(maximum(stop - 1, 0)))
        gap = b.let(minimum(others, 1) * (stop - 1 - others))
        for place, value in enumerate((stop - gap, gap)):
            found.store(b.index_cast(b.index(value), b.i64), 2 * number + place)
        return [b.apply("arith.ori", gaps[0], b.index(gap))]

    return Strays(found, b.less(b.name(b.fold(attention.queries, [b.index(0)], find)[0]), 1))


def _stop_of_sight(query: Query, mask: Mask, keys: Dim) -> Dim:
    """Counts the first `keys` keys up to the last one that the query sees, from the end."""
    b, size = query.evaluator.b, _SEARCHED_TOGETHER
    blocks = b.let(ceildiv(keys, size))

    def look_at_block(number: Dim, stop: Values) -> Values:
        def look() -> Values:
            first = b.let((blocks - 1 - number) * size)
            seen = keys_in_sight(
                lambda _: query, 1, mask, first, b.let(minimum(size, keys - first))
            )
            return [b.index(minimum(seen, 1) * first + seen)]

        return b.choose(b.less(b.name(stop[0]), 1), look, stop)

    def look_at_key(key: Dim, stop: Values) -> Values:
        return [b.select(query.sees(mask, key, SCALAR), b.index(key + 1), stop[0])]

    rough = b.name(b.fold(blocks, [b.index(0)], look_at_block)[0])  # at most a vector too far
    start = b.let(maximum(rough - query.evaluator.width, 0))
    return b.name(b.fold(rough, [b.index(0)], look_at_key, start)[0])
