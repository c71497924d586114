"""Fused attention with an online softmax. Only one tile of scores exists at a time.

    for each head, and each block of queries:             shared among the workgroups
      for each block of keys:
        copy the keys and values into panels
        for each tile of queries: scores, then weights, then weights times values
      normalize, apply the epilogue and write the result

Queries, keys and values come through the evaluator, so slices of a merged projection,
transposes, scales, rotary embeddings and grouped heads cost nothing more than the copy.
"""

import math
from collections.abc import Callable, Mapping

from iree.compiler import ir
from iree.compiler.dialects import arith

from kpad.ir.attention import Operand, attention_in
from kpad.ir.kernel_tag import KernelTag
from kpad.ir.structured import Position
from kpad.kernels.builder import Lanes, Values
from kpad.kernels.evaluator import Evaluator
from kpad.kernels.functions import exp_of_nonpositive
from kpad.kernels.memory import Buffer
from kpad.kernels.packing import Panels
from kpad.kernels.reductions import masked
from kpad.kernels.sharing import my_shares, unflatten
from kpad.kernels.tiles import free_registers, multiply_add
from kpad.symbolic import Dim, ceildiv, minimum, product, substitute

_LOWEST = -3.4028234663852886e38


def generate_attention(evaluator: Evaluator, tag: KernelTag) -> None:
    _Attention(evaluator, tag).generate()


class _Attention:
    def __init__(self, evaluator: Evaluator, tag: KernelTag) -> None:
        self.evaluator, self.b, self.tag = evaluator, evaluator.b, tag
        match = attention_in(evaluator.region, evaluator.shapes)
        assert match is not None
        self.match, b, width, roles = match, self.b, tag.lanes, match.roles
        self.sizes = evaluator.shapes.of_loops(match.output)
        self.head_loops = [*roles.batch, *roles.rows[:-1]]
        self.queries = self.sizes[roles.rows[-1]] if roles.rows else 1
        self.keys = self.sizes[match.output.reductions[0]]
        features = self.sizes[roles.column]
        assert isinstance(features, int)
        self.features = features
        self.block_keys = tag.block_panels * tag.panel
        self.query_stride = -(-match.head_size // width) * width
        self.output_stride = -(-features // width) * width
        self.head: dict[str, Dim] = {}

        self.query_block = Buffer.on_stack(b, tag.block_rows * self.query_stride)
        self.outputs = Buffer.on_stack(b, tag.block_rows * self.output_stride)
        self.largest = Buffer.on_stack(b, tag.block_rows)
        self.totals = Buffer.on_stack(b, tag.block_rows * width)
        self.weights = Buffer.on_stack(b, tag.tile_rows * self.block_keys)
        self.key_panels = Panels.on_stack(
            b, width, tag.tile_vectors, match.head_size, tag.block_panels
        )
        vectors = min(tag.tile_vectors, self.output_stride // width)
        self.value_panels = Panels.on_stack(
            b, width, vectors, self.block_keys, -(-features // (vectors * width))
        )

    def generate(self) -> None:
        b, tag = self.b, self.tag
        tiles = b.let(ceildiv(self.queries, tag.tile_rows))
        blocks = b.let(ceildiv(tiles, tag.block_rows // tag.tile_rows))
        grid = [*(self.sizes[loop] for loop in self.head_loops), blocks]
        with my_shares(b, product(grid)) as share:
            *head, block = unflatten(b, share.item, grid)
            self.head = {f"a{loop}": i for loop, i in zip(self.head_loops, head, strict=True)}
            base = b.let(tiles * block // blocks)
            first, stop = share.of(b.let(tiles * (block + 1) // blocks - base))
            with b.when(b.less(first, stop)):
                self._query_block(b.let((base + first) * tag.tile_rows), b.let(stop - first))

    def _query_block(self, first_query: Dim, tiles: Dim) -> None:
        b, tag = self.b, self.tag
        count = b.let(minimum(tiles * tag.tile_rows, self.queries - first_query))
        with b.loop(tiles * tag.tile_rows) as row:
            # The last tile is filled up with copies of the last query.
            self._start_row(row, b.let(minimum(first_query + row, self.queries - 1), self.queries))
        with b.loop(b.let(ceildiv(self.keys, self.block_keys))) as block:
            first_key = block * self.block_keys
            keys = b.let(minimum(self.block_keys, self.keys - first_key))
            self._copy_keys_and_values(first_key, keys)
            with b.loop(tiles) as tile:
                top = tile * tag.tile_rows
                rows = b.let(minimum(tag.tile_rows, count - top))
                self._scores(top, keys)
                with b.loop(rows) as row:
                    self._logits(top, row, first_query + top + row, first_key, keys)
                with b.loop(rows) as row:
                    self._exponentiate(top, row, keys)
                self._add_values(top, keys)
        with b.loop(count) as row:
            self._finish_row(row, first_query + row)

    def _start_row(self, row: Dim, query: Dim) -> None:
        b, width, operand = self.b, self.tag.lanes, self.match.query

        def copy(start: Dim, lanes: Lanes) -> None:
            position = self._at(operand, query=query, depth=start + lanes.index)
            elements = self.evaluator.element(operand.value, position, lanes)
            self.query_block.store_vector(elements, row * self.query_stride + start, width)

        b.each_vector(self.match.head_size, width, copy)
        zero = b.constant(0, b.f32)
        for start in range(0, self.output_stride, width):
            self.outputs.store_vector(zero, row * self.output_stride + start, width)
        self.totals.store_vector(zero, row * width, width)
        # Not -inf, which minus itself is NaN.
        self.largest.store(b.constant(_LOWEST, b.f32), row)

    def _copy_keys_and_values(self, first_key: Dim, keys: Dim) -> None:
        key, value = self.match.key, self.match.value
        self.key_panels.fill(
            self.evaluator,
            key.value,
            lambda depth, n: self._at(key, key=first_key + n, depth=depth),
            self.match.head_size,
            keys,
        )
        self.value_panels.fill(
            self.evaluator,
            value.value,
            lambda n, feature: self._at(value, key=first_key + n, feature=feature),
            keys,
            self.features,
        )

    def _scores(self, top: Dim, keys: Dim) -> None:
        def query(row: int, k: Dim) -> ir.Value:
            return self.query_block.load((top + row) * self.query_stride + k)

        depth = self.match.head_size
        self._product(query, self.key_panels, depth, keys, self.weights, 0, self.block_keys, False)

    def _add_values(self, top: Dim, keys: Dim) -> None:
        def weight(row: int, k: Dim) -> ir.Value:
            return self.weights.load(row * self.block_keys + k)

        stride = self.output_stride
        self._product(
            weight, self.value_panels, keys, self.features, self.outputs, top, stride, True
        )

    def _product(
        self,
        left: Callable[[int, Dim], ir.Value],
        right: Panels,
        depth: Dim,
        columns: Dim,
        result: Buffer,
        top: Dim,
        stride: int,
        adds: bool,
    ) -> None:
        b, width = self.b, self.tag.lanes

        def tile(panel: Dim, vectors: int) -> None:
            places = [
                (top + row) * stride + (panel * right.vectors + vector) * width
                for row in range(self.tag.tile_rows)
                for vector in range(vectors)
            ]
            free_registers(b, width)
            zero = b.constant(0, b.f32, width)
            sums = [result.load_vector(place, width) if adds else zero for place in places]
            sums = multiply_add(b, sums, vectors, depth, left, lambda k, n: right.load(panel, k, n))
            for value, place in zip(sums, places, strict=True):
                result.store_vector(value, place, width)

        vectors = b.let(ceildiv(columns, width))
        whole, rest = b.let(vectors // right.vectors), b.let(vectors % right.vectors)
        if whole != 0:
            with b.loop(whole) as panel:
                tile(panel, right.vectors)
        if rest != 0 and right.vectors > 1:
            with b.when(b.less(0, rest)):
                b.switch(rest, range(1, right.vectors), lambda count: tile(whole, count))

    def _logits(self, top: Dim, row: Dim, query: Dim, first_key: Dim, keys: Dim) -> None:
        """Applies scales and masks to a row of scores, and raises the row's maximum."""
        b, width, logits = self.b, self.tag.lanes, self.match.logits

        def step(start: Dim, lanes: Lanes, carried: Values) -> Values:
            place = row * self.block_keys + start
            position = self._at(logits, query=query, key=first_key + start + lanes.index)
            scores = self.weights.load_vector(place, width)
            with self.evaluator.given(self.match.scores.op.result, scores):
                x = masked(
                    b, self.evaluator.element(logits.value, position, lanes), lanes, -math.inf
                )
            self.weights.store_vector(x, place, width)
            return [b.at_least(carried[0], x)]

        before = self.largest.load(top + row)
        [tops] = b.fold_vectors(keys, width, [b.splat(before, width)], step)
        now = b.largest_lane(tops)
        self.largest.store(now, top + row)
        with b.when(b.less(0, first_key)):
            shrink = exp_of_nonpositive(b, b.splat(b.subtract(before, now), width))
            starts = range(0, self.output_stride, width)
            for buffer, place in [
                (self.totals, (top + row) * width),
                *((self.outputs, (top + row) * self.output_stride + start) for start in starts),
            ]:
                buffer.store_vector(
                    b.multiply(buffer.load_vector(place, width), shrink), place, width
                )

    def _exponentiate(self, top: Dim, row: Dim, keys: Dim) -> None:
        b, width = self.b, self.tag.lanes
        largest = b.splat(self.largest.load(top + row), width)

        def step(vector: Dim, carried: Values) -> Values:
            place = row * self.block_keys + vector * width
            weights = exp_of_nonpositive(
                b, b.subtract(self.weights.load_vector(place, width), largest)
            )
            self.weights.store_vector(weights, place, width)
            return [b.add(carried[0], weights)]

        place = (top + row) * width
        [total] = b.fold(ceildiv(keys, width), [self.totals.load_vector(place, width)], step)
        self.totals.store_vector(total, place, width)

    def _finish_row(self, row: Dim, query: Dim) -> None:
        b, width, output = self.b, self.tag.lanes, self.match.output
        total = b.across_lanes("arith.addf", self.totals.load_vector(row * width, width))
        scale = b.divide(1.0, total)
        is_empty = b.less(self.keys, 1)

        def write(start: Dim, lanes: Lanes) -> None:
            sums = self.outputs.load_vector(row * self.output_stride + start, width)
            average = b.multiply(sums, scale)
            if self.match.zeroes_nan:
                average = b.select(b.compare(arith.CmpFPredicate.OGT, total, 0.0), average, 0.0)
            elif not isinstance(is_empty, bool):
                average = b.select(is_empty, 0.0, average)
            indices = self._indices(query=query, feature=start + lanes.index)
            loops = [indices.get(f"a{loop}", 0) for loop in range(output.loop_count)]
            self.evaluator.finish(output, output.position_in(-1, loops), lanes, average)

        b.each_vector(self.features, width, write)

    def _indices(
        self, query: Dim = 0, key: Dim = 0, feature: Dim = 0, depth: Dim = 0
    ) -> Mapping[str, Dim]:
        roles = self.match.roles
        loops = {self.match.output.reductions[0]: key, roles.column: feature}
        loops |= dict.fromkeys(roles.rows[-1:], query)
        return {**self.head, "depth": depth, **{f"a{loop}": i for loop, i in loops.items()}}

    def _at(self, operand: Operand, **indices: Dim) -> Position:
        values = self._indices(**indices)
        return tuple(substitute(index, values) for index in operand.position)
