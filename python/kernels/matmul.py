"""The kernel for one contraction and its epilogue: matmuls in any spelling, and convolutions.

    for each block of rows, and each block of columns:    shared among the workgroups
      for each block of k:
        for each tile of rows, and each panel of columns:
          sum over k in registers, prefetching the next block of weights
          after the last block of k, apply the epilogue and write the result

The left operand is read in place. The right one is read from panels: those that a constant was
packed into at compile time, or else a copy of the current block.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from iree.compiler import ir

from kpad.ir.contraction import contractions_in, roles_of
from kpad.ir.kernel_tag import KernelTag
from kpad.ir.structured import Position
from kpad.kernels.builder import SCALAR, Lanes, Values
from kpad.kernels.depth import DepthBlock, DepthBlocks
from kpad.kernels.evaluator import Evaluator
from kpad.kernels.memory import CACHE_LINE, Buffer
from kpad.kernels.packing import Panels
from kpad.kernels.sharing import my_shares, unflatten
from kpad.kernels.tiles import free_registers, multiply_add, unrolling
from kpad.symbolic import (
    Dim,
    ceildiv,
    delinearize,
    minimum,
    product,
    stride_along,
    substitute,
    symbols_of,
)


@dataclass(frozen=True)
class Tile:
    batch: Sequence[Dim]
    first_row: Dim
    panel: Dim  # among all panels
    local_panel: Dim  # within the block
    block: DepthBlock
    number: Dim  # among the tiles that share this block of weights
    count: Dim


def generate_matmul(evaluator: Evaluator, tag: KernelTag) -> None:
    Matmul(evaluator, tag).generate()


class Matmul:
    def __init__(self, evaluator: Evaluator, tag: KernelTag) -> None:
        self.evaluator, self.b, self.tag = evaluator, evaluator.b, tag
        [self.op] = contractions_in(evaluator.region)
        roles = roles_of(self.op, evaluator.shapes)
        assert roles is not None
        self.roles, self.sizes = roles, evaluator.shapes.of_loops(self.op)
        self.row_sizes = [self.sizes[loop] for loop in roles.rows]
        self.rows, self.columns = product(self.row_sizes), self.sizes[roles.column]
        self.weights = evaluator.locate(*self._operand(roles.rhs, self._any_loops()))
        self.is_packed = bool(self.weights and self.weights[0].layout.panel == tag.panel)
        self.depth = DepthBlocks.of(self._depth_sizes(), self._inner_loop_count(), tag.block_depth)

    def generate(self) -> None:
        b, tag = self.b, self.tag
        tiles = b.let(ceildiv(self.rows, tag.tile_rows))
        tiles_in_block = max(1, tag.block_rows // tag.tile_rows)
        row_blocks = b.let(ceildiv(tiles, tiles_in_block))
        panels = ceildiv(self.columns, tag.panel)
        batch_sizes = [self.sizes[loop] for loop in self.roles.batch]
        grid = [*batch_sizes, row_blocks, ceildiv(panels, tag.block_panels)]
        kept_tiles = 1 if self.depth.count == 1 else tiles_in_block * tag.block_panels
        self.sums = Buffer.on_stack(b, kept_tiles * tag.tile_rows * tag.panel)
        if not self.is_packed:
            self.copy = Panels.on_stack(
                b, tag.lanes, tag.tile_vectors, self.depth.longest + tag.lanes, tag.block_panels
            )
        # Tiles differ in height by at most one row, so that none is left nearly empty.
        self.short = b.let(self.rows // tiles)
        self.taller = b.let(self.rows - self.short * tiles)

        with my_shares(b, product(grid)) as share:
            *batch, row_block, column_block = unflatten(b, share.item, grid)
            base = b.let(tiles * row_block // row_blocks)
            first, stop = share.of(b.let(tiles * (row_block + 1) // row_blocks - base))
            first_panel = column_block * tag.block_panels
            panel_count: Dim = tag.block_panels
            if panels % tag.block_panels != 0:
                panel_count = b.let(minimum(panel_count, panels - first_panel))
            with b.when(b.less(first, stop)), b.loop(self.depth.count) as depth_block:
                block = self.depth.block(b, depth_block)
                if not self.is_packed:
                    self._copy_block(batch, first_panel, block)
                with b.loop(count := b.let(stop - first)) as number, b.loop(panel_count) as local:
                    index = b.let(base + first + number)
                    row = b.let(index * self.short + minimum(index, self.taller))
                    tile = Tile(batch, row, first_panel + local, local, block, number, count)
                    self._tile(tile, index)

    def _tile(self, tile: Tile, index: Dim) -> None:
        b, tag = self.b, self.tag
        height, heights = self.short, range(tag.tile_rows, 0, -1)
        if self.taller != 0:
            height = b.let(height + minimum(index + 1, self.taller) - minimum(index, self.taller))
            if isinstance(self.short, int):
                heights = range(self.short + 1, self.short - 1, -1)
        slot: Dim = 0
        if self.depth.count != 1:
            slot = (tile.number * tag.block_panels + tile.local_panel) * tag.tile_rows * tag.panel
        is_last = b.less(self.depth.count, tile.block.number + 2)
        with b.when(is_last):
            self._prefetch_epilogue(tile, height)
        b.switch(height, heights, lambda rows: self._accumulate(tile, rows, slot))
        with b.when(is_last):
            self._finish(tile, height, slot)

    def _accumulate(self, tile: Tile, rows: int, slot: Dim) -> None:
        b, width = self.b, self.tag.lanes
        places = [slot + n * width for n in range(rows * self.tag.tile_vectors)]
        free_registers(b, width)
        sums = b.choose(
            b.less(0, tile.block.number),
            lambda: [self.sums.load_vector(place, width) for place in places],
            [b.constant(0, b.f32, width)] * len(places),
        )
        sums = b.fold(tile.block.runs, sums, lambda run, carried: self._run(tile, run, carried))
        for value, place in zip(sums, places, strict=True):
            self.sums.store_vector(value, place, width)

    def _run(self, tile: Tile, run: Dim, sums: Values) -> Values:
        """One stretch of k along which both operands have a constant stride."""
        b, tag, block = self.b, self.tag, tile.block
        rows, reduced = len(sums) // tag.tile_vectors, self.depth.indices(b, block, run)
        left = self._left(tile, rows, reduced)
        if not self.is_packed:

            def copied(k: Dim, vector: int) -> ir.Value:
                return self.copy.load(tile.local_panel, run * block.length + k, vector)

            return multiply_add(b, sums, tag.tile_vectors, block.length, left, copied)
        weights, start = self._weights_at(tile, reduced(0))

        def packed(k: Dim, vector: int) -> ir.Value:
            return weights.load_vector(start + k * tag.panel + vector * tag.lanes, tag.lanes)

        ahead = self._prefetcher(tile, rows, run, weights, start)
        return multiply_add(b, sums, tag.tile_vectors, block.length, left, packed, ahead)

    def _left(
        self, tile: Tile, rows: int, reduced: Callable[[Dim], list[Dim]]
    ) -> Callable[[int, Dim], ir.Value]:
        b, evaluator = self.b, self.evaluator

        def operand(row: int, k: Dim) -> tuple[ir.Value, Position]:
            loops = self._loops(tile.batch, tile.first_row + row, 0, reduced(k))
            return self._operand(self.roles.lhs, loops)

        step = b.probe()
        places = [place for row in range(rows) if (place := evaluator.locate(*operand(row, step)))]
        stride = stride_along(places[0][1], str(step)) if places else None
        if stride is None:
            return lambda row, k: evaluator.element(*operand(row, k), SCALAR)
        starts = [substitute(address, {str(step): 0}) for _, address in places]
        first = b.opaque(starts[0])
        # Rows a constant apart share a register.
        bases = [
            first + gap if isinstance(gap := start - starts[0], int) else b.opaque(start)
            for start in starts
        ]
        return lambda row, k: places[0][0].buffer.load(bases[row] + k * stride)

    def _weights_at(self, tile: Tile, reduced: Sequence[Dim]) -> tuple[Buffer, Dim]:
        loops = self._loops(tile.batch, 0, tile.panel * self.tag.panel, reduced)
        found = self.evaluator.locate(*self._operand(self.roles.rhs, loops))
        assert found is not None
        return found[0].buffer, self.b.opaque(found[1])

    def _prefetcher(
        self, tile: Tile, rows: int, run: Dim, weights: Buffer, start: Dim
    ) -> Callable[[Dim], None]:
        """Each tile fetches its part of the next block, so that memory is busy all the time."""
        b, tag, block = self.b, self.tag, tile.block
        steps, line = unrolling(rows * tag.tile_vectors), CACHE_LINE // weights.element_bytes
        lines = -(-steps * tag.panel // line)
        if self.rows == rows or 2 * rows < tag.tile_rows:  # the only tile

            def just_ahead(group: Dim) -> None:
                for number in range(lines):
                    weights.prefetch(start + group * steps * tag.panel + (env("NEAR", 32) + number) * line, env("NLOC", 3))

            return just_ahead
        size, done = block.runs * block.length, run * block.length
        is_last = (block.number + 1) // self.depth.count
        skipped = is_last * (tag.block_panels - 1) * product(self._depth_sizes())
        count = lines if rows < tag.tile_rows else -(-lines // env("PDIV", 2))
        stride = b.opaque(minimum(ceildiv(steps * tag.panel, tile.count * count), line))
        turns = (tile.number * size + done) // steps * count
        first = b.opaque(start + (size - done + skipped) * tag.panel + turns * stride)

        def next_block(group: Dim) -> None:
            for number in range(count * bool(env("FLOC", 2))):
                weights.prefetch(first + (group * count + number) * stride, env("FLOC", 2))

        return next_block

    def _prefetch_epilogue(self, tile: Tile, height: Dim) -> None:
        """The result's lines, and a residual's, arrive while the tile is being summed."""
        b, evaluator, tag = self.b, self.evaluator, self.tag
        if not env("EPI", 3):
            return
        lanes = b.lanes(tag.lanes)
        with b.loop(height) as row:
            place = self._result_at(
                tile.batch, tile.first_row + row, tile.panel * tag.panel + lanes.index
            )
            position = evaluator.landing(self.op.op.result, place)
            touched = [(evaluator.output, evaluator.output.address(position))]
            touched += evaluator.reads(evaluator.result, position, lambda op: op != self.op.op)
            for binding, address in touched:
                if stride_along(address, lanes.name) == 1 and symbols_of(row) & symbols_of(address):
                    first = substitute(address, {lanes.name: 0})
                    for offset in range(
                        0, tag.panel, CACHE_LINE // binding.buffer.element_bytes
                    ):
                        binding.buffer.prefetch(first + offset, env("EPI", 3))

    def _finish(self, tile: Tile, height: Dim, slot: Dim) -> None:
        b, tag = self.b, self.tag
        first_column = tile.panel * tag.panel
        with b.loop(height) as row:

            def write(start: Dim, lanes: Lanes) -> None:
                sums = self.sums.load_vector(
                    slot + row * tag.panel + start - first_column, tag.lanes
                )
                position = self._result_at(tile.batch, tile.first_row + row, start + lanes.index)
                self.evaluator.finish(self.op, position, lanes, sums)

            if self.columns % tag.panel == 0:
                b.each_vector(
                    tag.panel, tag.lanes, lambda start, lanes: write(first_column + start, lanes)
                )
            else:
                first = tile.panel * tag.tile_vectors
                b.each_vector(self.columns, tag.lanes, write, (first, first + tag.tile_vectors))

    def _copy_block(self, batch: Sequence[Dim], first_panel: Dim, block: DepthBlock) -> None:
        b, tag = self.b, self.tag
        first, columns = first_panel * tag.panel, tag.block_panels * tag.panel
        count = (
            columns
            if self.columns % columns == 0
            else b.let(minimum(columns, self.columns - first))
        )
        with b.loop(block.runs) as run:
            reduced = self.depth.indices(b, block, run)

            def position(k: Dim, column: Dim) -> Position:
                loops = self._loops(batch, 0, first + column, reduced(k))
                return self.op.position_in(self.roles.rhs, loops)

            rhs = self.op.inputs[self.roles.rhs]
            self.copy.fill(self.evaluator, rhs, position, block.length, count, run * block.length)

    def _loops(
        self, batch: Sequence[Dim], row: Dim, column: Dim, reduced: Sequence[Dim]
    ) -> list[Dim]:
        loops: list[Dim] = [0] * self.op.loop_count
        numbers = [*self.roles.batch, *self.roles.rows, self.roles.column, *self.op.reductions]
        indices = [*batch, *delinearize(row, self.row_sizes), column, *reduced]
        for number, index in zip(numbers, indices, strict=False):
            loops[number] = index
        return loops

    def _result_at(self, batch: Sequence[Dim], row: Dim, column: Dim) -> Position:
        return self.op.position_in(-1, self._loops(batch, row, column, []))

    def _operand(self, number: int, loops: Sequence[Dim]) -> tuple[ir.Value, Position]:
        return self.op.inputs[number], self.op.position_in(number, loops)

    def _any_loops(self) -> list[Dim]:
        return [0 if size == 1 else self.b.probe(size) for size in self.sizes]

    def _depth_sizes(self) -> list[Dim]:
        return [self.sizes[loop] for loop in self.op.reductions]

    def _inner_loop_count(self) -> int:
        """How many of the last k loops step through both operands as one loop would."""
        sizes = self._depth_sizes()
        for count in range(len(sizes), 1, -1):
            loops, k = self._any_loops(), self.b.probe()
            inner = delinearize(k, sizes[-count:])
            for loop, index in zip(self.op.reductions[-count:], inner, strict=True):
                loops[loop] = index
            found = (self.evaluator.locate(*self._operand(number, loops)) for number in (0, 1))
            if all(stride_along(place[1], str(k)) is not None for place in found if place):
                return count
        return 1


import os


def env(k, d):
    return int(os.environ.get(k, d))
