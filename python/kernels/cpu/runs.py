"""A run: a stretch of k along which both operands of a register tile have a constant stride."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from kpad.base.symbolic import Dim, ceildiv, minimum, product, stride_along, substitute
from kpad.encodings.kernel_tag import KernelTag
from kpad.kernels.core.evaluator import Evaluator
from kpad.kernels.core.problem import Operand, Problem
from kpad.kernels.cpu.depth import DepthBlock, DepthBlocks
from kpad.kernels.cpu.micro import MicroKernel, micro_kernel_named
from kpad.kernels.cpu.scratch import CACHE_LINE
from kpad.kernels.cpu.tiles import Prefetcher, unrolling

# How far ahead a tile fetches weights that no other tile has fetched for it. This covers the
# memory's latency, and takes little of the L1 cache.
STREAM_BYTES = 4096


@dataclass(frozen=True)
class Tile:
    """Where a register tile lies in the problem, and among the tiles of its block."""

    batch: Sequence[Dim]
    first_row: Dim
    panel: Dim  # among all panels
    local_panel: Dim  # within the block
    block: DepthBlock
    number: Dim  # among the tiles that share this block of weights
    count: Dim  # of those tiles
    most_rows: int  # in any of them
    column: Dim = 0  # within the panel, which short scalable registers cross in several turns

    @property
    def is_one_of_many(self) -> Dim:
        """1 if enough tiles share the block to repay a widened copy of it, and otherwise 0.

        Among so many tiles, each is at most one row short of full.
        """
        return minimum(self.count // max(5, self.most_rows - 1), 1)


class Run:
    """Gives the addresses of a tile's operands along one run, and prefetches the weights."""

    def __init__(
        self,
        evaluator: Evaluator,
        tag: KernelTag,
        problem: Problem,
        depth: DepthBlocks,
        tile: Tile,
        rows: int,
        number: Dim,
    ) -> None:
        self.evaluator, self.b, self.tag, self.problem = evaluator, evaluator.b, tag, problem
        self.tile, self.rows, self.length = tile, rows, tile.block.length
        self.done = number * self.length  # steps of this block in earlier runs
        self.step = depth.indices(self.b, tile.block, number)
        self.unrolled = tag.unroll or unrolling(rows * tag.tile_vectors)
        self._blocks = depth.count

    @property
    def micro(self) -> type[MicroKernel]:
        return micro_kernel_named(self.tag.micro_kernel)

    @property
    def takes_signed_codes(self) -> bool:
        """Whether the instruction takes the weights' codes for signed bytes, beside signed rows."""
        return not self.micro.takes_signs(True, False)

    @property
    def columns(self) -> list[Dim]:
        """The column of the panel at which each of a row's registers of sums starts."""
        return [self.tile.column + n * self.b.step for n in range(self.tag.tile_vectors)]

    def register_columns(self, micro: MicroKernel) -> list[Dim]:
        """The column of the panel at which each register of weights starts."""
        return [self.tile.column + column for column in micro.columns]

    def left(self, row: int, k: Dim, within: Dim = 0) -> Operand:
        return self.problem.left(self.tile.batch, self.tile.first_row + row, self.step(k), within)

    def whole_steps(self) -> Dim:
        """How many steps the run has, not counting a last one that k ends in the middle of."""
        if not self.problem.is_ragged:
            return self.length
        if self.problem.steps[-1] == 1:  # such a loop's index is 0 even past its end
            return 0
        return self.b.let(self.length - self.step(self.length)[-1] // self.problem.steps[-1])

    def row_addresses(self) -> Callable[[int, Dim], Dim] | None:
        """Gives the left operand's address for a row and a step.

        Returns None unless that operand is in memory, with a constant stride along the run.
        """
        b, step = self.b, self.b.probe()
        places = (self.evaluator.locate(*self.left(row, step)) for row in range(self.rows))
        addresses = [place[1] for place in places if place]
        stride = stride_along(addresses[0], str(step)) if addresses else None
        if stride is None:
            return None
        starts = [substitute(address, {str(step): 0}) for address in addresses]
        first = b.opaque(starts[0])
        # Rows a constant apart share a register.
        bases = [
            first + gap if isinstance(gap := start - starts[0], int) else b.opaque(start)
            for start in starts
        ]
        return lambda row, k: bases[row] + k * stride

    def panel_addresses(self) -> Callable[[Dim], Dim]:
        """Gives the address of the packed weights for a step."""
        start, stride = self._panel_start, self.problem.panel_stride
        return lambda k: start + k * stride

    def prefetcher(self, steps: int, turns: int = 1) -> Prefetcher:
        """The loop must call the result with a counter, `turns` times in every `steps` steps."""
        later_block, distance = self._block_prefetcher(steps, turns), self.tag.prefetch_steps
        # Such a tile has at most two others beside it, so it waits for memory and not for products.
        is_short = self.problem.rows == self.rows or self.rows < self.tag.tile_rows - 1
        if is_short and self.tag.prefetch_blocks:
            distance = distance or self._stream_steps

        def ahead(turn: Dim) -> None:
            later_block(turn)
            if distance:
                size = steps * self.problem.panel_stride // turns
                self._prefetch_later_steps(distance, turn, size)

        return ahead

    @property
    def _stream_steps(self) -> int:
        assert self.problem.weights is not None
        step_bytes = self.problem.panel_stride * self.problem.weights.buffer.element_bytes
        return -(-STREAM_BYTES // step_bytes)

    def _prefetch_later_steps(self, distance: int, turn: Dim, size: int) -> None:
        assert self.problem.weights is not None
        buffer = self.problem.weights.buffer
        first = self.panel_addresses()(distance) + turn * size
        for offset in range(0, size, CACHE_LINE // buffer.element_bytes):
            buffer.prefetch(first + offset, locality=3)

    def _block_prefetcher(self, steps: int, turns: int) -> Prefetcher:
        """Each tile fetches its part of a later block of weights, so that memory is always busy.

        A tile that turns out to be alone fetches just ahead of itself instead.
        """
        assert self.problem.weights is not None
        b, tag, tile, buffer = self.b, self.tag, self.tile, self.problem.weights.buffer
        distance = tag.prefetch_blocks
        if not distance or self.problem.rows == self.rows or 2 * self.rows <= tag.tile_rows:
            return lambda turn: None
        stride, line = self.problem.panel_stride, CACHE_LINE // buffer.element_bytes
        # A full tile is seldom alone, so it need cover only half of a block. The hardware makes up
        # for the rest, unless a step takes so little that it sees no stream.
        fewest_tiles = 2 if self.rows == tag.tile_rows and stride > line else 1
        if isinstance(self.problem.rows, int):
            fewest_tiles = max(1, min(self.problem.rows, tag.block_rows) // (2 * tag.tile_rows))
        count = max(1, round(steps * stride / (line * turns * fewest_tiles)))
        size = tile.block.runs * self.length
        wraps = (tile.block.number + distance) // self._blocks
        skipped = wraps * (tag.block_panels - 1) * product(self.problem.steps)
        spacing = ceildiv(steps * stride, tile.count * count * turns)
        widest = max(line, -(-steps * stride // (count * turns * fewest_tiles)))
        has_others = b.let(minimum(tile.count - 1, 1))
        spacing = b.opaque(spacing - has_others * (spacing - minimum(spacing, widest)))
        earlier = (tile.number * size + self.done) // steps * count * turns
        in_later_block = (distance * size - self.done + skipped) * stride + earlier * spacing
        lead = has_others * in_later_block + (1 - has_others) * self._stream_steps * stride
        first = b.opaque(self._panel_start + lead)

        def next_block(turn: Dim) -> None:
            for number in range(count):
                buffer.prefetch(first + (turn * count + number) * spacing)

        return next_block

    @cached_property
    def _panel_start(self) -> Dim:
        column = self.tile.panel * self.tag.panel
        place = self.evaluator.locate(*self.problem.right(self.tile.batch, column, self.step(0)))
        assert place is not None
        return self.b.opaque(place[1])
