"""The online softmax of a few rows, which take their keys a block at a time, across the lanes."""

from collections.abc import Callable

from iree.compiler import ir
from iree.compiler.dialects import arith

from kpad.base.symbolic import Dim
from kpad.encodings.attention.op import Attention
from kpad.kernels.core.attention_indexing import Query
from kpad.kernels.core.builder import SCALAR, Builder, Lanes, Values
from kpad.kernels.core.functions import exp_for_products
from kpad.kernels.core.memory import Buffer
from kpad.kernels.core.reductions import masked
from kpad.kernels.cpu.attention_strays import KeyRun

LOWEST = -3.4028234663852886e38  # not -inf, which minus itself is NaN


def averages(b: Builder, attention: Attention, sums: ir.Value, totals: ir.Value) -> ir.Value:
    """Divides weighted sums of values by the totals of their weights."""
    average = b.multiply(sums, b.divide(1.0, totals))
    if attention.zeroes_nan:
        return b.select(b.compare(arith.CmpFPredicate.OGT, totals, 0.0), average, 0.0)
    is_empty = b.less(attention.keys, 1)
    return average if isinstance(is_empty, bool) else b.select(is_empty, 0.0, average)


class RunningRows:
    """Holds each row's query, its largest logit so far, and its sums of weights and of values.

    `weights` holds a block of scores for `weight_rows` rows, which `weigh` turns into weights.
    """

    def __init__(
        self, b: Builder, attention: Attention, rows: int, weight_rows: int, block_keys: int
    ) -> None:
        self.b, self.attention, self.block_keys = b, attention, block_keys
        assert isinstance(attention.head_size, int) and isinstance(attention.features, int)
        self.depth, self.features = attention.head_size, attention.features
        self.query_stride = -(-self.depth // b.span) * b.span
        self.output_stride = -(-self.features // b.span) * b.span
        self.queries = Buffer.scratch(b, rows * self.query_stride)
        self.outputs = Buffer.scratch(b, rows * self.output_stride)
        self.weights = Buffer.scratch(b, weight_rows * block_keys)
        self._largest = Buffer.scratch(b, rows)
        self._totals = Buffer.scratch(b, rows * b.span)

    def start(self, row: Dim, query: Query) -> None:
        b = self.b

        def copy(start: Dim, lanes: Lanes) -> None:
            elements = query.read(self.attention.query, lanes, depth=start + lanes.index)
            place = row * self.query_stride + start + lanes.first
            self.queries.store_vector(masked(b, elements, lanes, 0), place)

        b.each_vector(self.depth, b.span, copy)
        zero = b.constant(0, b.f32)
        for start in b.each_register(self.output_stride):
            self.outputs.store_vector(zero, row * self.output_stride + start)
        self._totals.store_vector(zero, row * b.span)
        self._largest.store(b.constant(LOWEST, b.f32), row)

    def weigh(self, top: Dim, rows: int, query: Callable[[Dim], Query], keys: KeyRun) -> None:
        """Weighs the tile from row `top` on, in two loops, so that the rows' waits overlap."""
        with self.b.loop(rows) as row:
            self._raise_largest(top + row, row * self.block_keys, query(row), keys)
        with self.b.loop(rows) as row:
            self._exponentiate(top + row, row * self.block_keys, keys.count)

    def finish(self, row: Dim, query: Query) -> None:
        """Divides the row's sums by its total weight, and writes them."""
        b = self.b
        totals = masked(b, self._totals.load_vector(row * b.span), b.lanes(), 0)
        total = b.across_lanes("arith.addf", totals)

        def write(start: Dim, lanes: Lanes) -> None:
            sums = self.outputs.load_vector(row * self.output_stride + start + lanes.first)
            query.write(averages(b, self.attention, sums, total), start, lanes)

        if self.features == 1:  # the result may have no dim for a vector to lie along
            sums = self.outputs.load(row * self.output_stride)
            query.write(averages(b, self.attention, sums, total), 0, SCALAR)
        else:
            b.each_vector(self.features, b.span, write)

    def _raise_largest(self, row: Dim, place: Dim, query: Query, keys: KeyRun) -> None:
        """Turns a row of scores into logits, and rescales the sums if one is the largest yet."""
        b, last = self.b, place + keys.count - 1

        def step(start: Dim, lanes: Lanes, carried: Values) -> Values:
            scores = self.weights.load_vector(place + start + lanes.first)
            logits = query.logits(scores, keys.first + start, lanes)
            self.weights.store_vector(logits, place + start + lanes.first)
            return [b.at_least(carried[0], logits)]

        def with_stray() -> Values:
            """The loop has given it the logit of the hidden key whose place it takes."""
            logit = query.logits(last_score, keys.key(b, keys.count - 1), SCALAR)
            self.weights.store(logit, last)
            return [b.at_least(now, logit)]

        before, last_score = b.splat(self._largest.load(row), b.width), self.weights.load(last)
        now = b.largest_lane(b.fold_vectors(keys.count, b.span, [before], step)[0])
        [now] = b.choose(b.less(0, keys.gap), with_stray, [now])
        self._largest.store(now, row)
        with b.when(b.less(0, keys.first)):
            self._shrink(row, exp_for_products(b, b.subtract(before, now)))

    def _exponentiate(self, row: Dim, place: Dim, keys: Dim) -> None:
        b = self.b
        largest = b.splat(self._largest.load(row), b.width)

        def step(number: Dim, carried: Values) -> Values:
            logits = self.weights.load_vector(place + number * b.step)
            weights = exp_for_products(b, b.subtract(logits, largest))
            self.weights.store_vector(weights, place + number * b.step)
            return [b.add(carried[0], weights)]

        [total] = b.fold(b.registers_for(keys), [b.constant(0, b.f32, b.width)], step)
        self._totals.add_to_vector(total, row * b.span)

    def _shrink(self, row: Dim, factor: ir.Value) -> None:
        def shrink(buffer: Buffer, place: Dim) -> None:
            buffer.store_vector(self.b.multiply(buffer.load_vector(place), factor), place)

        shrink(self._totals, row * self.b.span)
        for start in self.b.each_register(self.output_stride):
            shrink(self.outputs, row * self.output_stride + start)
