"""Loads the operands of one run for the micro-kernel, in each way that they can be stored.

Weights that are quantized in groups are in groups.py, and exact integer products in integers.py.
"""

from collections.abc import Callable

from iree.compiler import ir

from kpad.base.symbolic import Dim
from kpad.encodings.declarations import is_exact
from kpad.kernels.core.builder import SCALAR, Values
from kpad.kernels.cpu.micro import MicroKernel
from kpad.kernels.cpu.packing import Panels, Rows
from kpad.kernels.cpu.runs import Run
from kpad.kernels.cpu.tiles import Prefetcher, sum_steps, sum_steps_in_chains

Left = Callable[[int, Dim], ir.Value]  # gives a row's word at a step of k
Right = Callable[[Dim, int], ir.Value]  # gives one of the registers of weights at a step of k


def add_floats(
    run: Run,
    micro: MicroKernel,
    sums: Values,
    rows_copy: Rows | None,
    copy: Panels,
    from_copy: bool,
    fills_copy: bool,
) -> Values:
    """Both operands are widened to f32, an element at a time.

    The weights are read from `copy` if `from_copy` is set, and otherwise from their own panels.
    With `fills_copy`, those that are read from panels are also written to `copy`.
    """
    b, problem = run.b, run.problem
    rows = None if rows_copy else run.row_addresses()

    def left(row: int, k: Dim) -> ir.Value:
        if rows_copy:
            return rows_copy.load(row, run.done + k)
        if rows is None or problem.activations is None:
            return b.to_f32(run.evaluator.element(*run.left(row, k), SCALAR))
        return b.to_f32(problem.activations.buffer.load(rows(row, k)))

    columns = run.register_columns(micro)

    def copied(k: Dim, n: int) -> ir.Value:
        return copy.load(run.tile.local_panel, run.done + k, columns[n])

    if not (problem.weights and problem.weights.layout.panel):
        return sum_steps(micro, sums, run.length, left, copied, unrolled=run.unrolled)
    weights = problem.weights.buffer
    address, ahead = run.panel_addresses(), run.prefetcher(run.unrolled)
    spacing = b.opaque(run.tile.is_one_of_many) if fills_copy else 0

    def packed(k: Dim, n: int) -> ir.Value:
        wide = b.to_f32(weights.load_vector(address(k) + columns[n]))
        if fills_copy:  # with few tiles nothing reads the copy, so one row takes every store
            copy.store(wide, run.tile.local_panel, (run.done + k) * spacing, columns[n])
        return wide

    right = copied if from_copy else packed
    # So short a tile holds all of the rows, so that equal rows still get equal sums.
    is_short = 2 * run.rows < run.tag.tile_rows
    # Chains round otherwise, and an exact product's rows must not depend on their number.
    add = sum_steps_in_chains if is_short and not is_exact(problem.op.op) else sum_steps
    return add(micro, sums, run.length, left, right, ahead, run.unrolled)


def add_words(run: Run, micro: MicroKernel, sums: Values) -> Values:
    """Both operands are stored in whole words, as the instruction takes them."""
    left, (right, ahead) = left_words(run, micro), right_words(run, micro)
    assert left is not None
    return sum_steps(micro, sums, run.length, left, right, ahead, run.unrolled)


def left_words(run: Run, micro: MicroKernel) -> Left | None:
    """Returns None unless the elements of a step lie side by side in memory."""
    activations, rows = run.problem.activations, run.row_addresses()
    places = [run.evaluator.locate(*run.left(0, 0, within)) for within in (0, 1)]
    first, second = (place[1] if place else 0 for place in places)
    if activations is None or rows is None or second - first != 1:
        return None
    return lambda row, k: activations.buffer.load_as(micro.word, rows(row, k))


def right_words(run: Run, micro: MicroKernel) -> tuple[Right, Prefetcher]:
    assert run.problem.weights is not None
    buffer, lane = run.problem.weights.buffer, run.b.i32
    address, ahead = run.panel_addresses(), run.prefetcher(run.unrolled)
    offsets = [column * micro.k_step for column in run.register_columns(micro)]
    return lambda k, n: buffer.load_vector_as(lane, address(k) + offsets[n]), ahead
