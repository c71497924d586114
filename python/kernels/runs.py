"""A run: a stretch of k along which both operands of a register tile have a constant stride."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from kpad.ir.kernel_tag import KernelTag
from kpad.kernels.depth import DepthBlock, DepthBlocks
from kpad.kernels.evaluator import Evaluator
from kpad.kernels.memory import CACHE_LINE
from kpad.kernels.problem import Operand, Problem
from kpad.symbolic import Dim, ceildiv, minimum, product, stride_along, substitute


def env(k, d):
    return int(os.environ.get(k, d))


_STREAMING_DISTANCE = 8192  # bytes; nearer prefetches measured slower than none


@dataclass(frozen=True)
class Tile:
    batch: Sequence[Dim]
    first_row: Dim
    panel: Dim  # among all panels
    local_panel: Dim  # within the block
    block: DepthBlock
    number: Dim  # among the tiles that share this block of weights
    count: Dim


class Run:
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
        self._blocks = depth.count

    def left(self, row: int, k: Dim, within: Dim = 0) -> Operand:
        return self.problem.left(self.tile.batch, self.tile.first_row + row, self.step(k), within)

    def row_addresses(self) -> Callable[[int, Dim], Dim] | None:
        """Of each row at each step, if the left operand is in memory with such a stride."""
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

    def panel_addresses(self, steps: int) -> tuple[Callable[[Dim], Dim], Callable[[Dim], None]]:
        """The address of each step of packed weights, and what to prefetch every `steps` steps."""
        weights = self.problem.weights
        operand = self.problem.right(
            self.tile.batch, self.tile.panel * self.tag.panel, self.step(0)
        )
        place = self.evaluator.locate(*operand)
        assert weights is not None and place is not None
        stride = weights.layout.storage_shape(weights.shape)[-1]
        assert isinstance(stride, int)
        start = self.b.opaque(place[1])
        return lambda k: start + k * stride, self._prefetcher(start, stride, steps)

    def _prefetcher(self, start: Dim, stride: int, steps: int) -> Callable[[Dim], None]:
        """Each tile fetches its part of the next block, so that memory is busy all the time."""
        assert self.problem.weights is not None
        b, tag, tile, buffer = self.b, self.tag, self.tile, self.problem.weights.buffer
        line = CACHE_LINE // buffer.element_bytes
        lines = -(-steps * stride // line)
        if self.problem.rows == self.rows or 2 * self.rows <= tag.tile_rows:  # the only tile
            ahead = start + env("NEAR", _STREAMING_DISTANCE) // buffer.element_bytes

            def same_stream(group: Dim) -> None:
                for number in range(lines * bool(env("NEAR", 1))):
                    buffer.prefetch(ahead + group * steps * stride + number * line, env("NLOC", 3))

            return same_stream
        size = tile.block.runs * self.length
        is_last = (tile.block.number + 1) // self._blocks
        skipped = is_last * (tag.block_panels - 1) * product(self.problem.steps)
        # A full tile is seldom one of few, so half of the lines is enough.
        count = lines if self.rows < tag.tile_rows else -(-lines // 2)
        spacing = b.opaque(minimum(ceildiv(steps * stride, tile.count * count), line))
        turns = (tile.number * size + self.done) // steps * count
        first = b.opaque(start + (size - self.done + skipped) * stride + turns * spacing)

        def next_block(group: Dim) -> None:
            for number in range(count):
                buffer.prefetch(first + (group * count + number) * spacing)

        return next_block
