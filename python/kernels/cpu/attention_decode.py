"""Attention for a few queries, where reading the keys and values is all of the cost.

for each group of heads that share keys and values:    shared among the workgroups
  for each block of keys that the mask does not hide, and each of a dynamic number of queries:
    dot products of each key, read in place, with all of the group's queries
    an online softmax
    each value, read in place, times all of the group's weights
  normalize, apply the epilogue and write the result

Each product prefetches what the next one reads, so that memory is never idle.

A query's sums take the same steps however many the few are, and whichever whole blocks its keys
lie in. So a language model's token gets the same bits alone, in a batch and among guesses.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from iree.compiler import ir

from kpad.base.symbolic import Dim, ceildiv, maximum, minimum, product
from kpad.encodings.attention.op import Attention, Operand
from kpad.encodings.kernel_tag import KernelTag
from kpad.kernels.core.attention_indexing import Query
from kpad.kernels.core.builder import Builder, Condition, Lanes, Values, unflatten
from kpad.kernels.core.evaluator import Evaluator
from kpad.kernels.core.memory import Buffer
from kpad.kernels.core.reductions import masked
from kpad.kernels.cpu.attention_lookahead import keys_in_sight, prefetch
from kpad.kernels.cpu.attention_operands import room_for
from kpad.kernels.cpu.attention_softmax import RunningRows
from kpad.kernels.cpu.attention_strays import KeyRun, Strays, find_strays
from kpad.kernels.cpu.sharing import my_range
from kpad.kernels.cpu.tiles import multiply_add

_FEW_QUERIES = 8  # more are worth a lane each
_LEAST_GROUP = (
    4  # A smaller one waits for its keys and values, so it takes several queries if it can.
)
_MAX_GROUP = 8
_BLOCK_KEYS = 128


def has_few_queries(evaluator: Evaluator, attention: Attention) -> Condition:
    """Whether this form is the better one."""
    b, queries = evaluator.b, attention.queries
    if queries == attention.keys:
        return False  # an encoder has few queries only when it has little to do
    if any(room_for(size) != size for size in (attention.head_size, attention.features)):
        return False
    anywhere = Query.anywhere(evaluator, attention)
    if anywhere.gathers(attention.value, "feature"):
        return False
    if anywhere.gathers(attention.key, "depth") and anywhere.gathers(attention.key, "key"):
        return False
    return b.less(queries, _FEW_QUERIES + 1)


def generate_decode_attention(evaluator: Evaluator, attention: Attention, tag: KernelTag) -> None:
    b, single = evaluator.b, _Decode(evaluator, attention, tag, 1)
    strays = None
    if single.serial_dims and attention.mask_varies_by_query and not single.has_transposed_keys:
        strays = find_strays(evaluator, attention, _FEW_QUERIES)
    together = _LEAST_GROUP // single.group if single.serial_dims else 1
    if together <= 1:
        return single.generate(strays)
    # Queries that have strays take different keys, even from one block.
    are_together = b.all_of([b.less(1, attention.queries), strays.are_absent if strays else True])
    with b.when(b.apply("arith.xori", are_together, 1)):
        single.generate(strays)
    with b.when(are_together):
        _Decode(evaluator, attention, tag, together).generate(None)
    return None


class _Decode:
    """A group holds rows that share their keys, each for `together` queries of a dynamic dim."""

    def __init__(
        self, evaluator: Evaluator, attention: Attention, tag: KernelTag, together: int
    ) -> None:
        self.evaluator, self.b, self.attention = evaluator, evaluator.b, attention
        self.sizes = attention.shape
        self.group_dims = attention.sharing_dims
        self.sharers = product(self.sizes[dim] for dim in self.group_dims)
        self.shared = max(n for n in range(1, _MAX_GROUP + 1) if self.sharers % n == 0)
        self.together, self.group = together, self.shared * together
        self.tile_vectors = max(1, tag.tile_rows * tag.tile_vectors // self.group)
        # The queries of a dynamic dim take a block one after another, while it is in the cache.
        self.serial_dims = [dim for dim in attention.dims("query") if dim not in self.group_dims]
        self.serial = product(self.sizes[dim] for dim in self.serial_dims)
        rows = self.group * (ceildiv(_FEW_QUERIES, together) if self.serial_dims else 1)
        self.rows = RunningRows(self.b, attention, rows, self.group, _BLOCK_KEYS)
        self.products = Buffer.scratch(self.b, self.group * self.b.span**2)
        anywhere = Query.anywhere(evaluator, attention)
        self.has_transposed_keys = anywhere.gathers(attention.key, "depth") > 0

    def generate(self, strays: Strays | None) -> None:
        b, attention, all_keys = self.b, self.attention, self.attention.keys
        dims = [dim for dim in attention.head_dims if dim not in self.group_dims]
        grid = [*(self.sizes[dim] for dim in dims), self.sharers // self.shared]
        with b.loop(*my_range(b, product(grid))) as item:
            *indices, self.part = unflatten(b, item, grid)
            self.head = Query(self.evaluator, attention, dict(zip(dims, indices, strict=True)))
            with self._each_group(), b.loop(self.group) as row:
                self.rows.start(self.top + row, self._query(row))
            with b.loop(b.let(ceildiv(all_keys, _BLOCK_KEYS))) as block, self._each_group():
                keys = self._keys_from(block * _BLOCK_KEYS, strays)
                with b.when(b.less(0, keys.count)):
                    if self.has_transposed_keys:
                        self._score_transposed(keys)
                    else:
                        (self._score_each if b.is_scalable else self._score)(keys)
                    self.rows.weigh(self.top, self.group, self._query, keys)
                    self._add_values(keys)
            with self._each_group(), b.loop(self._rows_present()) as row:
                self.rows.finish(self.top + row, self._query(row))

    def _keys_from(self, first: Dim, strays: Strays | None) -> KeyRun:
        """The keys of a block up to the last that the group sees."""
        b, attention = self.b, self.attention

        def in_sight(keys: Dim) -> Dim:
            return keys_in_sight(self._query, self.group, attention.mask, first, keys)

        if strays is None:
            return KeyRun(first, in_sight(b.let(minimum(_BLOCK_KEYS, attention.keys - first))))
        stop, gap = strays.stop_and_gap(self.first_query)
        rest = b.let(maximum(stop - first, 0))
        chosen = b.choose(
            b.less(_BLOCK_KEYS, rest),
            lambda: [b.index(in_sight(_BLOCK_KEYS)), b.index(0)],
            [b.index(rest), b.index(gap)],
        )
        return KeyRun(first, *map(b.name, chosen))

    @contextmanager
    def _each_group(self) -> Iterator[None]:
        """Loops over the serial dim. Each group has the running rows from `top` on."""
        with self.b.loop(self.b.let(ceildiv(self.serial, self.together))) as number:
            self.first_query, self.top = number * self.together, number * self.group
            yield

    def _rows_present(self) -> Dim:
        return self.b.let(minimum(self.together, self.serial - self.first_query) * self.shared)

    def _query(self, row: Dim) -> Query:
        """The last group is filled up with copies of the last query."""
        b, sizes = self.b, [self.sizes[dim] for dim in self.group_dims]
        indices = unflatten(b, self.part * self.shared + row % self.shared, sizes)
        query = b.let(minimum(self.first_query + row // self.shared, self.serial - 1), self.serial)
        moved = dict(zip(self.group_dims, indices, strict=True))
        return self.head.moved(moved | dict.fromkeys(self.serial_dims, query))

    def _score(self, keys: KeyRun) -> None:
        """Scores a vector of keys at a time, so that their lanes are summed together."""
        b, width, size = self.b, self.b.span, self.rows.depth
        with b.loop(b.let(ceildiv(keys.count, width))) as number:
            with b.loop(b.let(minimum(width, keys.count - number * width))) as lane:
                key = keys.key(b, number * width + lane)
                prefetch(self.head, self.attention.value, key, self.rows.features)
                sums = [b.constant(0, b.f32, width)] * self.group
                for start in range(0, size, width):
                    sums = self._add_products(
                        key, start, b.lanes(b.span, min(width, size - start)), sums
                    )
                for row, value in enumerate(sums):
                    self.products.store_vector(value, (row * width + lane) * width)
            with b.loop(self.group) as head:
                places = [(head * width + lane) * width for lane in range(width)]
                scores = _sum_each(b, [self.products.load_vector(at) for at in places])
                self.rows.weights.store_vector(scores, head * _BLOCK_KEYS + number * width)

    def _score_each(self, keys: KeyRun) -> None:
        """Scalable registers have no shuffles, but an instruction that sums their lanes."""
        b = self.b
        with b.loop(keys.count) as number:
            key, zeros = keys.key(b, number), [b.constant(0, b.f32, b.width)] * self.group
            prefetch(self.head, self.attention.value, key, self.rows.features)
            sums = b.fold_vectors(self.rows.depth, b.span, zeros, partial(self._add_products, key))
            for row, value in enumerate(sums):
                score = b.across_lanes("arith.addf", masked(b, value, b.lanes(), 0))
                self.rows.weights.store(score, row * _BLOCK_KEYS + number)

    def _score_transposed(self, keys: KeyRun) -> None:
        """Keys that are stored side by side take a lane each."""
        b, rows = self.b, self.rows

        def score(start: Dim, lanes: Lanes) -> None:
            key = keys.first + start + lanes.index
            sums = multiply_add(
                b,
                [b.constant(0, b.f32, b.width)] * self.group,
                1,
                rows.depth,
                lambda row, k: rows.queries.load((self.top + row) * rows.query_stride + k),
                lambda k, _: self.head.read(self.attention.key, lanes, key=key, depth=k),
            )
            for row, value in enumerate(sums):
                rows.weights.store_vector(value, row * _BLOCK_KEYS + start + lanes.first)

        b.each_vector(keys.count, b.span, score)

    def _add_products(self, key: Dim, start: Dim, lanes: Lanes, sums: Values) -> Values:
        x, rows = self._read(self.attention.key, key, start, lanes), self.rows
        first = self.top * rows.query_stride + start + lanes.first
        places = (first + row * rows.query_stride for row in range(self.group))
        return [
            self.b.fma(rows.queries.load_vector(place), x, total)
            for place, total in zip(places, sums, strict=True)
        ]

    def _add_values(self, keys: KeyRun) -> None:
        starts = range(0, self.rows.features, self.b.span)
        for number in range(0, len(starts), self.tile_vectors):
            some = starts[number : number + self.tile_vectors]
            with self.b.loop(self.b.turns) as turn:
                self._add_features(keys, some, turn)

    def _add_features(self, keys: KeyRun, starts: range, turn: Dim) -> None:
        b, rows = self.b, self.rows

        def add(sums: Values, first: Dim, count: Dim, gap: Dim) -> Values:
            def value(k: Dim, number: int) -> ir.Value:
                key = keys.first + first + k
                if starts[number] == 0:
                    prefetch(self.head, self.attention.key, key + _BLOCK_KEYS, rows.depth)
                lanes = b.lanes(b.span, min(b.span, rows.features - starts[number]), turn)
                return self._read(self.attention.value, key + gap, starts[number], lanes)

            def weight(row: int, k: Dim) -> ir.Value:
                return rows.weights.load(row * _BLOCK_KEYS + first + k)

            return multiply_add(b, sums, len(starts), count, weight, value)

        places = [
            (self.top + row) * rows.output_stride + start + turn * b.step
            for row in range(self.group)
            for start in starts
        ]
        sums = [b.constant(0, b.f32, b.width)] * len(places)
        if keys.gap == 0:
            sums = add(sums, 0, keys.count, 0)
        else:
            others = b.let(keys.count - 1)
            sums = add(add(sums, 0, others, 0), others, 1, keys.gap)
        for total, place in zip(sums, places, strict=True):
            rows.outputs.add_to_vector(total, place)

    def _read(self, operand: Operand, key: Dim, start: Dim, lanes: Lanes) -> ir.Value:
        """Reads a register of one key or value, with zeros past its end."""
        run = start + lanes.index
        return masked(
            self.b, self.head.read(operand, lanes, key=key, depth=run, feature=run), lanes, 0
        )


def _sum_each(b: Builder, vectors: Values) -> ir.Value:
    """Lane n of the result is the sum of vector n's lanes."""
    evens, odds = (range(first, 2 * len(vectors), 2) for first in (0, 1))
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [b.add(b.shuffle(*pair, evens), b.shuffle(*pair, odds)) for pair in pairs]
    return vectors[0]
