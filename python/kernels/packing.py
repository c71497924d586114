"""Copies a block of a run-time operand into panels on the stack, transposing where needed."""

from collections.abc import Callable
from dataclasses import dataclass

from iree.compiler import ir

from kpad.ir.structured import Position
from kpad.kernels.builder import Builder, Lanes, Values
from kpad.kernels.evaluator import Evaluator
from kpad.kernels.memory import Buffer
from kpad.symbolic import Dim, ceildiv, minimum, round_up


@dataclass(frozen=True)
class Panels:
    """[panel, k, columns of a panel]. Columns past the operand's last hold anything."""

    buffer: Buffer
    width: int
    vectors: int  # across a panel
    depth: int

    @classmethod
    def on_stack(cls, b: Builder, width: int, vectors: int, depth: int, count: int) -> "Panels":
        depth = int(round_up(depth, width))  # type: ignore[arg-type]
        return cls(Buffer.on_stack(b, count * depth * vectors * width), width, vectors, depth)

    def load(self, panel: Dim, k: Dim, vector: int) -> ir.Value:
        return self.buffer.load_vector(self._start(panel * self.vectors + vector, k), self.width)

    def fill(
        self,
        evaluator: Evaluator,
        value: ir.Value,
        position: Callable[[Dim, Dim], Position],
        depth: Dim,
        columns: Dim,
        first_k: Dim = 0,
    ) -> None:
        """Row `first_k + k` of each panel gets the elements at `position(k, column)`."""
        b = evaluator.b
        lanes = b.lanes(self.width)
        run = b.probe() * self.width + lanes.index
        along_columns = evaluator.gathers(value, position(b.probe(), run), lanes)
        if evaluator.gathers(value, position(run, b.probe()), lanes) < along_columns:
            return self._fill_transposing(evaluator, value, position, depth, columns, first_k)
        with b.loop(depth) as k:

            def copy(start: Dim, active: Lanes) -> None:
                elements = evaluator.element(value, position(k, start + active.index), active)
                self.store(b.to_f32(elements), start // self.width, first_k + k)

            b.each_vector(columns, self.width, copy)
        return None

    def _fill_transposing(
        self,
        evaluator: Evaluator,
        value: ir.Value,
        position: Callable[[Dim, Dim], Position],
        depth: Dim,
        columns: Dim,
        first_k: Dim,
    ) -> None:
        b, width = evaluator.b, self.width
        square = Buffer.on_stack(b, width * width)
        with b.loop(b.let(ceildiv(columns, width))) as vector:
            present = b.let(minimum(width, columns - vector * width))

            def copy(start: Dim, active: Lanes) -> None:
                with b.loop(present) as lane:
                    at = position(start + active.index, vector * width + lane)
                    square.store_vector(
                        b.to_f32(evaluator.element(value, at, active)), lane * width, width
                    )
                rows = [square.load_vector(lane * width, width) for lane in range(width)]
                kept = active.count if isinstance(active.count, int) else width
                for k, elements in enumerate(transpose(b, rows)[:kept]):
                    self.store(elements, vector, first_k + start + k)

            b.each_vector(depth, width, copy)

    def store(self, elements: ir.Value, vector: Dim, k: Dim) -> None:
        self.buffer.store_vector(elements, self._start(vector, k), self.width)

    def _start(self, vector: Dim, k: Dim) -> Dim:
        panel = vector // self.vectors
        return ((panel * self.depth + k) * self.vectors + vector % self.vectors) * self.width


def transpose(b: Builder, rows: Values) -> Values:
    """Swaps ever larger blocks across the diagonal."""
    rows, width, size = list(rows), len(rows), 1
    while size < width:
        low = [lane - size + width if lane & size else lane for lane in range(width)]
        high = [lane + width if lane & size else lane + size for lane in range(width)]
        for top in (row for row in range(width) if not row & size):
            pair = rows[top], rows[top + size]
            rows[top], rows[top + size] = b.shuffle(*pair, low), b.shuffle(*pair, high)
        size *= 2
    return rows
