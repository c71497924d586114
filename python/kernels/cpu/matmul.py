"""The kernel for one contraction and its epilogue: matmuls in any spelling, and convolutions.

    for each block of rows and of columns, in the tag's order:    shared among the workgroups
      for each block of k:
        for each tile of rows:
          for each panel of columns, in turns if the registers are too short to cross it:
            sum the block in registers, prefetching the next one, and add it to the earlier ones
          after the last block of k, apply the epilogue and write the result

The left operand is read in place, unless it is narrow, transposed or has no constant stride along
k. The right one is read from panels: those that a constant was packed into at compile time, or else
a copy of the current block. Narrow weights are widened into such a copy where enough tiles share
it. The tag names the micro-kernel that multiplies the operands. Paired products have loops of their
own, in paired.py.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial

from iree.compiler import ir

from kpad.analysis.regions import region_ops
from kpad.analysis.structured import Position
from kpad.base.plugins import users_code
from kpad.base.symbolic import (
    Dim,
    ceildiv,
    is_at_most,
    minimum,
)
from kpad.encodings import Layout
from kpad.encodings.formats import Grouped, Rotated, RotatedRows
from kpad.encodings.kernel_tag import KernelTag
from kpad.encodings.parameters import is_users_name
from kpad.ir.ops import element_type
from kpad.ir.tiling import tile_of
from kpad.kernels.core.bindings import Binding
from kpad.kernels.core.builder import Builder, Condition, Lanes, Values
from kpad.kernels.core.evaluator import Evaluator
from kpad.kernels.core.memory import Buffer
from kpad.kernels.cpu.blocks import Block, BlockedMatmul
from kpad.kernels.cpu.convolution import generate_convolution
from kpad.kernels.cpu.depth import DepthBlock, DepthBlocks
from kpad.kernels.cpu.groups import add_groups, copy_levels
from kpad.kernels.cpu.integers import IntegerProducts
from kpad.kernels.cpu.micro import MicroKernel, micro_kernel_named, operands_in
from kpad.kernels.cpu.micro.fma import Fma
from kpad.kernels.cpu.micro.paired import PairedFma
from kpad.kernels.cpu.micro.records import RecordKernel
from kpad.kernels.cpu.packing import Panels, Rows
from kpad.kernels.cpu.paired import PairedMatmul
from kpad.kernels.cpu.products import add_floats, add_words
from kpad.kernels.cpu.records import add_records
from kpad.kernels.cpu.rotated import add_rotated, copy_bytes
from kpad.kernels.cpu.runs import Run, Tile
from kpad.kernels.cpu.tiles import free_registers
from kpad.kernels.cpu.winograd import generate_winograd

_DEEPEST_COPY = 1024  # of the left operand, to keep it in the L1 cache
_DEEPEST_LEVELS = 1024  # words of k in a block of codes whose widened copy stays in the L2 cache
_TILES_THAT_REPAY_LEVELS = 8  # making that copy takes about half as long as one tile
_TILES_THAT_REPAY_BYTES = 3  # likewise, but each tile gains more
_BLOCKS_IN_PART = 128  # of k; a longer sum would round away too much of each block
# A transposed left operand takes a cache line for each step of k, and few of those stay cached.
_DEEPEST_COLUMN = 64
_MOST_VECTORS_PER_IDLE = 13  # across the result; among more, an idle vector costs under 8%
_NARROWEST_BLOCK = 128  # in columns, that repays a copy of such an operand


def generate_matmul(evaluator: Evaluator, tag: KernelTag) -> None:
    if tag.micro_kernel == PairedFma.name:
        PairedMatmul(evaluator, tag).generate()
    elif is_users_name(tag.micro_kernel):  # any step may run its code
        kernel = _Matmul(evaluator, tag)
        with users_code(f"the micro-kernel {tag.micro_kernel}"):
            kernel.generate()
    elif not tag.patch_tiles:
        _Matmul(evaluator, tag).generate()
    elif any(map(tile_of, region_ops(evaluator.region))):
        generate_winograd(evaluator, tag)
    else:
        generate_convolution(evaluator, tag)


def _is_narrow(operand: Binding | None) -> bool:
    """Whether the operand's own elements are 16-bit floats."""
    return operand is not None and isinstance(operand.buffer.element, ir.F16Type | ir.BF16Type)


def _reaches(b: Builder, index: Dim, bound: Dim) -> Condition:
    return b.less(bound - 1, index)


class _Matmul(BlockedMatmul):
    def __init__(self, evaluator: Evaluator, tag: KernelTag) -> None:
        super().__init__(evaluator, tag)
        b, problem, tag = self.b, self.problem, self.tag
        self.micro = self._checked(micro_kernel_named(tag.micro_kernel))
        limit = max(1, tag.block_depth // problem.unit)
        self.depth = DepthBlocks.of(problem.steps, problem.inner_loop_count(), limit)
        kept = 1 if self.depth.count == 1 else self.tiles_in_block
        size, kind = kept * tag.tile_rows * self.width, element_type(problem.op.init)
        self.sums = Buffer.scratch(b, size, kind)
        self.addition = "arith.addf" if kind == b.f32 else "arith.addi"
        is_long = not is_at_most(self.depth.count, _BLOCKS_IN_PART)
        self.totals = Buffer.scratch(b, size) if is_long and kind == b.f32 else None
        # Narrow floats are widened by a block's first tile, which leaves a copy for the others.
        is_narrow = bool(self.layout.storage or (self.layout.panel and _is_narrow(problem.weights)))
        self.widens = is_narrow and problem.unit == 1 and self.tiles != 1
        # Among this many tiles, each is at most one row short of full.
        is_rotated = isinstance(self.layout.format, Rotated)
        fewest = _TILES_THAT_REPAY_BYTES if is_rotated else _TILES_THAT_REPAY_LEVELS
        self.many_tiles = max(fewest, tag.tile_rows - 1)
        depth = self.depth.longest * problem.unit
        self.copies_levels = self._may_copy_levels(depth)
        is_copied = self.widens or self.copies_levels or not self.layout.panel
        panels = tag.block_panels if is_copied else 0
        words = depth // self.micro.k_step if self.copies_levels else depth
        self.copy = Panels.scratch(b, tag.panel, words + b.span, panels)
        self.rows_copy = self._room_for_rows()
        is_exact = problem.unit > 1 and not self.layout.storage
        self.integers = IntegerProducts(evaluator, tag, problem, self.depth) if is_exact else None

    @cached_property
    def _record_sums(self) -> Buffer:
        return Buffer.scratch(self.b, self.tag.tile_rows * self.tag.panel, self.b.i32)

    def _checked(self, micro: type[MicroKernel]) -> type[MicroKernel]:
        """Only IR that was written by hand, or a user's encoding, can fail these checks."""
        activations = self.problem.activations
        sums_integers = isinstance(element_type(self.problem.op.init), ir.IntegerType)
        left = activations.layout if activations else Layout(())
        operands = operands_in(left, self.layout, sums_integers)
        if not micro.runs_on(self.tag):
            raise ValueError(f"its target does not have the micro-kernel {micro.name}")
        if operands not in micro.operands or not micro.reads(self.layout):
            problem = f"the micro-kernel {micro.name} cannot read {operands} in this layout"
            if issubclass(micro, RecordKernel):
                problem += "; it needs weights in panels of whole vectors, in records"
                problem += f" of a multiple of {micro.k_step} steps" if micro.k_step > 1 else ""
            raise ValueError(problem)
        if operands == "f32" and isinstance(self.layout.format, Grouped) and micro is not Fma:
            raise ValueError(f"floats times grouped codes take {Fma.name}, and not {micro.name}")
        if isinstance(left.format, RotatedRows) and left.format.bits == 16 and not micro.widens:
            raise ValueError(f"the micro-kernel {micro.name} takes bytes, and not {left.storage}")
        return micro

    def _may_copy_levels(self, depth: int) -> bool:
        """Whether a block of codes is widened once, before its tiles, when those are many."""
        has_few_tiles = is_at_most(self.tiles + 1, self.many_tiles)
        fits = depth // self.micro.k_step <= _DEEPEST_LEVELS
        return self.micro.copies(self.layout.format) and fits and not has_few_tiles

    def _room_for_rows(self) -> Rows | None:
        """Makes room to copy a tile's rows. Returns None where they are best read in place."""
        tag, depth = self.tag, self.depth.longest
        if self.problem.unit != 1 or depth > _DEEPEST_COPY:
            return None
        row_stride, k_stride = self.problem.left_strides(self.depth.outer, self.depth.inner)
        is_transposed = row_stride == 1 and k_stride != 1 and self.problem.rows != 1
        pays = is_transposed and depth > _DEEPEST_COLUMN and self.width >= _NARROWEST_BLOCK
        if k_stride is not None and not pays and not _is_narrow(self.problem.activations):
            return None
        return Rows.scratch(self.b, tag.tile_rows, depth, is_transposed)

    def generate(self) -> None:
        b, tag = self.b, self.tag
        with self.each_block() as part, b.loop(self.depth.count) as depth_block:
            block = self.depth.block(b, depth_block)
            first_tile = Tile(part.batch, 0, part.first_panel, 0, block, 0, part.tiles, 1)
            if not self.layout.panel:
                self._copy_block(part.batch, part.first_panel, block)
            if self.copies_levels:
                self._copy_levels(first_tile)
            if self.integers and self.integers.flips:
                with self._across_block(first_tile) as tile:
                    self.integers.find_excess(tile)
            with b.loop(part.tiles) as number:
                index = b.let(part.first_tile + number)
                row = self.first_row(index)
                tile = replace(first_tile, first_row=row, number=number, most_rows=tag.tile_rows)
                self._tile(part, tile, index)

    def _tile(self, part: Block, tile: Tile, index: Dim) -> None:
        b, tag = self.b, self.tag
        height, heights = self.height(index)
        slot = 0 if self.depth.count == 1 else tile.number * tag.tile_rows * self.width
        is_last = self.depth.is_last(b, tile.block)
        with b.when(is_last):
            self.prefetch_epilogue(part, tile.first_row, height)
        if self.rows_copy:
            self._copy_rows(self.rows_copy, tile, height)
        if self.integers:
            self.integers.copy_rows(tile, height)
        accumulate = partial(self._each_panel, tile, slot)
        tall = [rows for rows in heights if rows >= tag.tile_rows - 1]
        if self.widens and tall:
            is_copied = b.all_of([b.less(0, tile.number), b.less(0, tile.is_one_of_many)])
            with b.when(is_copied):
                b.switch(height, tall, partial(accumulate, True))
            with b.when(b.any_of([b.less(tile.number, 1), b.less(tile.is_one_of_many, 1)])):
                b.switch(height, heights, partial(accumulate, False))
        elif self.copies_levels and tall:
            with b.when(_reaches(b, tile.count, self.many_tiles)):
                b.switch(height, tall, partial(accumulate, True))
            with b.when(b.less(tile.count, self.many_tiles)):
                b.switch(height, heights, partial(accumulate, False))
        else:
            b.switch(height, heights, partial(accumulate, not self.layout.panel))
        if self.totals:
            self._add_to_totals(self.totals, tile.block.number, slot, is_last)
        with b.when(is_last):
            self.finish(part, tile.first_row, height, self.sums, slot)

    def _each_panel(self, first: Tile, slot: Dim, from_copy: bool, rows: int) -> None:
        with self._across_block(first) as tile:
            place = slot + tile.local_panel * self.tag.panel + tile.column
            accumulate = partial(self._accumulate, tile, place, from_copy, rows)
            last = self._vectors_in_last_panel(rows)
            if last == self.tag.tile_vectors:
                accumulate(last)
            else:
                whole = self.problem.columns // self.tag.panel
                with self.b.when(self.b.less(tile.panel, whole)):
                    accumulate(self.tag.tile_vectors)
                with self.b.when(_reaches(self.b, tile.panel, whole)):
                    accumulate(last)

    def _vectors_in_last_panel(self, rows: int) -> int:
        """The last panel gets a narrower tile of its own, where that repays the code for it."""
        columns, full = self.problem.columns, self.tag.tile_vectors
        is_plain = not (self.b.is_scalable or isinstance(self.layout.format, Grouped))
        if not (is_plain and isinstance(columns, int)) or rows < self.tag.tile_rows - 1:
            return full
        vectors = ceildiv(columns, self.b.span)
        idle = -vectors % full
        return full - idle if vectors > full and idle * _MOST_VECTORS_PER_IDLE >= vectors else full

    def _copy_levels(self, first: Tile) -> None:
        b, run = self.b, partial(Run, self.evaluator, self.tag, self.problem, self.depth)
        with (
            b.when(_reaches(b, first.count, self.many_tiles)),
            self._across_block(first) as tile,
            b.loop(tile.block.runs) as number,
        ):
            fill = copy_bytes if isinstance(self.layout.format, Rotated) else copy_levels
            fill(run(tile, 1, number), self.copy)

    @contextmanager
    def _across_block(self, first: Tile) -> Iterator[Tile]:
        """Loops over the places of a tile in each of the block's panels."""
        b, tag, count = self.b, self.tag, self.panels_from(first.panel)
        free_registers(tag)
        with b.loop(count) as local, b.loop(self._turns(first.panel + local)) as turn:
            column = turn * tag.tile_vectors * b.step
            yield replace(first, panel=first.panel + local, local_panel=local, column=column)
        free_registers(tag)

    def _turns(self, panel: Dim) -> Dim:
        """How many turns a tile takes to cross a panel. The last panel may be narrower."""
        b, size, columns = self.b, self.tag.panel, self.problem.columns
        if b.turns == 1 or columns % size == 0:
            return b.turns
        return b.let(ceildiv(minimum(size, columns - panel * size) * b.turns, size))

    def _accumulate(self, tile: Tile, slot: Dim, from_copy: bool, rows: int, vectors: int) -> None:
        """Only that many vectors of each row are kept, so LLVM does not compute the others."""
        b = self.b
        places = [
            slot + row * self.width + vector * b.step
            for row in range(rows)
            for vector in range(self.tag.tile_vectors)
        ]
        zero = b.constant(0, self.sums.element, b.width)
        run = partial(Run, self.evaluator, self.tag, self.problem, self.depth, tile, rows)

        def store(sums: Values) -> None:
            for number, (value, place) in enumerate(zip(sums, places, strict=True)):
                if number % self.tag.tile_vectors < vectors:
                    self.sums.store_vector(value, place)

        micro = self.micro(b, rows, self.tag.tile_vectors)

        def add(number: Dim, sums: Values) -> Values:
            if isinstance(micro, RecordKernel):
                return add_records(run(number), micro, sums)
            if self.problem.unit > 1:
                return add_words(run(number), micro, sums)
            fills = self.widens and rows >= self.tag.tile_rows - 1
            return add_floats(run(number), micro, sums, self.rows_copy, self.copy, from_copy, fills)

        step = b.let(tile.block.number % _BLOCKS_IN_PART) if self.totals else tile.block.number
        if isinstance(self.layout.format, Grouped):
            with b.when(b.less(step, 1)):
                store([zero] * len(places))
            with b.loop(tile.block.runs) as number:
                copy = self.copy if from_copy else None
                if isinstance(self.layout.format, Rotated):
                    add_rotated(run(number), self.sums, places, self._record_sums, copy)
                else:
                    add_groups(run(number), self.sums, places, copy)
        else:
            if self.integers:
                sums = self.integers.sums(tile, rows)
            else:
                sums = micro.sums(lambda _: zero, lambda zeros: b.fold(tile.block.runs, zeros, add))

            def with_earlier_blocks() -> Values:
                earlier = map(self.sums.load_vector, places)
                return [b.apply(self.addition, *pair) for pair in zip(earlier, sums, strict=True)]

            store(b.choose(b.less(0, step), with_earlier_blocks, sums))

    def _add_to_totals(self, totals: Buffer, block: Dim, slot: Dim, is_last: Condition) -> None:
        """Adds each finished part of a long k to `totals`, and leaves the whole in `sums`."""
        b = self.b
        ends_part = _reaches(b, block % _BLOCKS_IN_PART, _BLOCKS_IN_PART - 1)
        has_earlier_parts = _reaches(b, block, _BLOCKS_IN_PART)
        with (
            b.when(b.any_of([ends_part, b.all_of([is_last, has_earlier_parts])])),
            b.loop(b.registers_for(self.tag.tile_rows * self.width)) as register,
        ):
            place = slot + register * b.step
            part = self.sums.load_vector(place)
            [whole] = b.choose(
                has_earlier_parts, lambda: [b.add(totals.load_vector(place), part)], [part]
            )
            totals.store_vector(whole, place)
            self.sums.store_vector(whole, place)

    def _copy_rows(self, copy: Rows, tile: Tile, height: Dim) -> None:
        b, block = self.b, tile.block
        with b.loop(block.runs) as run:
            step = self.depth.indices(b, block, run)

            def element(row: Dim, k: Dim, lanes: Lanes) -> ir.Value:
                left = self.problem.left(tile.batch, tile.first_row + row, step(k))
                return b.to_f32(self.evaluator.element(*left, lanes))

            copy.fill(b, element, height, block.length, run * block.length)

    def _copy_block(self, batch: Sequence[Dim], first_panel: Dim, block: DepthBlock) -> None:
        b, tag, problem = self.b, self.tag, self.problem
        first = first_panel * tag.panel
        count: Dim = self.width
        columns = problem.columns
        if columns % count != 0:
            count = b.let(minimum(count, columns - first))
        with b.loop(block.runs) as run:
            step = self.depth.indices(b, block, run)

            def position(k: Dim, column: Dim) -> Position:
                return problem.right(batch, first + column, step(k))[1]

            value, _ = problem.right(batch, 0, step(0))
            self.copy.fill(self.evaluator, value, position, block.length, count, run * block.length)
