"""Multiplies by weights that are quantized in groups along k.

Each group is summed by itself, and then added with its scale to sums that stay in memory. That
leaves all registers to the group. The weights' format says where its fields are and what they mean.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from iree.compiler import ir

from kpad.base.symbolic import Dim
from kpad.encodings.formats import GROUP, Grouped, QuantizedRows
from kpad.encodings.formats.fields import CORRECTIONS, SCALES
from kpad.encodings.kernel_tag import KernelTag
from kpad.ir.lookup import look_up_bytes
from kpad.kernels.core.bindings import Binding
from kpad.kernels.core.builder import SCALAR, Builder, Values
from kpad.kernels.core.memory import Buffer
from kpad.kernels.cpu.micro import MicroKernel
from kpad.kernels.cpu.packing import Panels
from kpad.kernels.cpu.runs import Run
from kpad.kernels.cpu.tiles import multiply_add

SHORT_TILE = 2  # rows; it has registers to spare
_UNROLLED_GROUPS = 2
_CORRECTED_BITS = 8  # a row's correction is for the middle code of this width


def add_groups(run: Run, sums: Buffer, places: list[Dim], levels: Panels | None) -> None:
    """Adds a run to the tile's vectors, which lie at `places` in `sums`.

    Float activations are multiplied by the `levels` that `copy_levels` has left, if any.
    """
    b, problem = run.b, run.problem
    if problem.activations and isinstance(problem.activations.layout.format, QuantizedRows):
        groups: Groups = _IntegerGroups(run, sums, places)
    else:
        groups = _FloatGroups(run, sums, places, levels)
    whole = run.whole_steps()
    with b.loop(whole) as block:
        groups.add_block(block, problem.unit)
    if problem.is_ragged:
        with b.when(b.less(whole, run.length)):
            rest = problem.depth[-1] % problem.unit
            assert isinstance(rest, int)
            groups.add_block(whole, rest)


def copy_levels(run: Run, copy: Panels) -> None:
    """Widens a run's codes. They are not scaled, so a tile gets the same sums from either."""
    b, weights, address = run.b, run.problem.weights, run.panel_addresses()
    assert weights is not None and isinstance(weights.layout.format, Grouped)
    stored = weights.layout.format
    with b.loop(run.length) as block:
        start = (run.done + block) * stored.k_unit
        for first in _group_starts(b, stored.group, stored.k_unit):
            registers = [Register(weights, address(block), n, run.tag) for n in run.columns]
            levels = [stored.levels(register, first) for register in registers]
            with b.loop(stored.group // stored.steps_in_word) as word:
                for step in range(stored.steps_in_word):
                    k = first + word * stored.steps_in_word + step
                    for level, column in zip(levels, run.columns, strict=True):
                        copy.store(level(k), run.tile.local_panel, start + k, column)


def _group_starts(b: Builder, group: int, steps: int) -> Iterator[Dim]:
    """Yields the first step of each whole group. Many share one loop, to keep the code short."""
    if steps // group <= _UNROLLED_GROUPS:
        yield from range(0, steps - group + 1, group)
    else:
        with b.loop(steps // group) as number:
            yield number * group


@dataclass(frozen=True)
class Register:
    """The `Block` of the columns that one register holds."""

    weights: Binding
    start: Dim  # of the block
    column: Dim  # of the panel
    machine: KernelTag

    @property
    def b(self) -> Builder:
        return self.weights.buffer.b

    @property
    def width(self) -> Dim:
        return self.b.width

    def load(self, field: str, k: Dim, kind: str) -> ir.Value:
        b, buffer = self.b, self.weights.buffer
        address = self.start + self.weights.layout.offset_in_block(k, self.column, field)
        if kind == "bf16":
            return b.from_bf16(buffer.load_vector_as(b.i16, address))
        return buffer.load_vector_as(ir.Type.parse(kind), address)

    def integer(self, dim: Dim) -> ir.Value:
        return self.b.convert("arith.index_cast", self.b.index(dim), self.b.i32)

    def look_up(self, table: Sequence[int], words: ir.Value) -> ir.Value:
        return look_up_bytes(self.b, table, words, self.machine.architecture)


class Groups:
    """What the two kinds of activations share. `k` counts steps from the start of a block."""

    def __init__(self, run: Run, sums: Buffer, places: list[Dim]) -> None:
        weights = run.problem.weights
        assert weights is not None and isinstance(weights.layout.format, Grouped)
        self.run, self.b, self.weights, self.format = run, run.b, weights, weights.layout.format
        self.rows, self._address = run.row_addresses(), run.panel_addresses()
        self._loads = self.format.k_unit // self.format.steps_in_word
        self._prefetch = run.prefetcher(1, self._loads)
        self._sums, self._places = sums, places

    def add_block(self, block: Dim, steps: int) -> None:
        """Adds the first `steps` steps of a block of the run."""
        raise NotImplementedError

    def registers(self, block: Dim, columns: list[Dim]) -> list[Register]:
        return [Register(self.weights, self._address(block), n, self.run.tag) for n in columns]

    def prefetch(self, block: Dim, k: Dim) -> None:
        """To be called for each word of codes."""
        self._prefetch(block * self._loads + k // self.format.steps_in_word)

    def scales(self, block: Dim, k: Dim) -> Values:
        return [self.format.scale(each, k) for each in self.registers(block, self.run.columns)]

    def offsets(self, block: Dim, k: Dim) -> Values:
        """Empty if the format has none."""
        columns = self.run.columns if self.format.has_offsets else []
        return [self.format.offset(each, k) for each in self.registers(block, columns)]

    def add_products(self, *terms: tuple[Iterator[ir.Value], Values]) -> None:
        """A term has a factor for each of the tile's vectors, and one for each column of them."""
        for number, place in enumerate(self._places):
            factors = [(next(own), shared[number % len(shared)]) for own, shared in terms]
            updated = self._sums.load_vector(place)
            for own, shared in factors:
                updated = self.b.fma(own, shared, updated)
            self._sums.store_vector(updated, place, keep=self.run.rows > SHORT_TILE)


class _FloatGroups(Groups):
    """Multiplies floats by the codes' levels."""

    def __init__(self, run: Run, sums: Buffer, places: list[Dim], copy: Panels | None) -> None:
        super().__init__(run, sums, places)
        self._copy = copy

    def add_block(self, block: Dim, steps: int) -> None:
        group = self.format.group
        for first in _group_starts(self.b, group, steps):
            self._add_group(block, first, group)
        if rest := steps % group:
            self._add_group(block, steps - rest, rest)

    def _add_group(self, block: Dim, first: Dim, steps: int) -> None:
        b, totals = self.b, self._group_sums(block, first, steps)
        are_scaled = self.format.has_offsets
        scales = [b.constant(1, b.f32, b.width)] if are_scaled else self.scales(block, first)
        self.add_products((iter(totals), scales))

    def _group_sums(self, block: Dim, first: Dim, steps: int) -> Values:
        b, run, in_word = self.b, self.run, self.format.steps_in_word
        level = self._levels(block, first)

        def add_word(count: int, word: Dim, totals: Values) -> Values:
            start = first + word * in_word
            self.prefetch(block, start)

            def left(row: int, k: Dim) -> ir.Value:
                return b.to_f32(run.evaluator.element(*run.left(row, block, start + k), SCALAR))

            def right(k: Dim, n: int) -> ir.Value:
                return level(start + k, n)

            # A short tile mostly widens, which is quicker where each shift is a constant.
            unrolled = count if run.rows <= SHORT_TILE else 0
            return multiply_add(b, totals, run.tag.tile_vectors, count, left, right, unrolled)

        zeros = [b.constant(0, b.f32, b.width)] * (run.rows * run.tag.tile_vectors)
        words, rest = divmod(steps, in_word)
        totals = b.fold(words, zeros, partial(add_word, in_word))
        return add_word(rest, words, totals) if rest else totals

    def _levels(self, block: Dim, first: Dim) -> Callable[[Dim, int], ir.Value]:
        """Gives a register of levels, for a step of the group that starts at `first`."""
        run, columns, copy = self.run, self.run.columns, self._copy
        if copy:
            start = (run.done + block) * self.format.k_unit
            return lambda k, n: copy.load(run.tile.local_panel, start + k, columns[n])
        levels = [self.format.levels(each, first) for each in self.registers(block, columns)]
        return lambda k, n: levels[n](k)


class _IntegerGroups(Groups):
    """Takes dot products of bytes, over one group of the activations at a time."""

    def __init__(self, run: Run, sums: Buffer, places: list[Dim]) -> None:
        super().__init__(run, sums, places)
        assert run.problem.activations is not None
        self._activations = run.problem.activations
        self._steps = min(self.format.group, self._activations.layout.k_unit)  # summed as integers

    def add_block(self, block: Dim, steps: int) -> None:
        b, layout, rows = self.b, self._activations.layout, self.rows
        assert rows is not None
        with b.loop(-(-steps // layout.k_unit)) as part:
            skipped, first = part * layout.format.block_size(1), part * layout.k_unit
            starts = [rows(row, block) + skipped for row in range(self.run.rows)]
            with b.loop(layout.k_unit // self._steps) as number:
                self._add_group(block, first, number * self._steps, starts)

    def _corrections(self, starts: list[Dim], within: Dim) -> Callable[[int], ir.Value]:
        """Gives a row's correction. It is summed here if the weights' groups are the shorter."""
        b = self.b
        if self._steps == self._activations.layout.k_unit:
            return lambda row: self._load(b.i32, starts[row], 0, CORRECTIONS)
        micro = self.run.micro(b, len(starts), 1, right_signed=self.run.takes_signed_codes)
        ones = b.constant(0x01010101, b.i32, b.width)

        def add_words(carried: Values) -> Values:
            for k in range(0, self._steps, micro.k_step):
                left = partial(self._word, micro, starts, within + k)
                carried = micro.step(carried, left, lambda _: ones)
            return carried

        sums = micro.sums(lambda _: b.constant(0, b.i32, b.width), add_words)
        return lambda row: b.apply("arith.muli", sums[row], -128)

    def _add_group(self, block: Dim, first: Dim, within: Dim, starts: list[Dim]) -> None:
        """The activations' group starts at step `first`, and the weights' `within` steps later."""
        b, k, corrections = self.b, first + within, self._corrections(starts, within)
        totals = self._integer_sums(block, first, within, starts, corrections)
        scales, offsets = self.scales(block, k), self.offsets(block, k)
        zeros = [self.format.zero_point(own, k) for own in self.registers(block, self.run.columns)]

        def row_scale(row: int) -> ir.Value:
            return self._load(b.f32, starts[row], 0, SCALES)

        def code_sum(row: int) -> ir.Value:
            return b.multiply(b.convert("arith.sitofp", corrections(row), b.f32), -1 / 128)

        def products() -> Iterator[ir.Value]:
            """Applies each row's scale, and each zero point that is not the middle code."""
            for number, integer in enumerate(totals):
                row, zero = number // len(zeros), zeros[number % len(zeros)]
                total = b.convert("arith.sitofp", integer, b.f32)
                if zero is not None:
                    total = b.fma(b.subtract(self.format.middle, zero), code_sum(row), total)
                yield b.multiply(total, row_scale(row))

        def row_sums() -> Iterator[ir.Value]:
            for row in range(len(starts)):
                yield from [b.multiply(code_sum(row), row_scale(row))] * len(offsets)

        self.add_products((products(), scales), *([(row_sums(), offsets)] if offsets else []))

    def _integer_sums(
        self,
        block: Dim,
        first: Dim,
        within: Dim,
        starts: list[Dim],
        corrections: Callable[[int], ir.Value],
    ) -> Values:
        """The codes are unsigned. A row's correction takes the middle code out of each."""
        b, run, stored = self.b, self.run, self.format
        narrower = _CORRECTED_BITS - stored.byte_bits
        flips = run.takes_signed_codes and not narrower  # which subtracts the middle code too
        micro = run.micro(b, run.rows, run.tag.tile_vectors, right_signed=run.takes_signed_codes)
        registers = self.registers(block, run.register_columns(micro))

        def correction(row: int) -> ir.Value:
            if flips or not stored.middle:
                return b.constant(0, b.i32, b.width)
            whole = b.splat(corrections(row), b.width)
            return b.apply("arith.shrsi", whole, narrower) if narrower else whole

        def add_word(word: Dim, carried: Values) -> Values:
            start = within + word * stored.steps_in_word
            self.prefetch(block, first + start)
            for k in (start + n for n in range(0, stored.steps_in_word, micro.k_step)):
                loaded = (stored.code_bytes(each, first + k) for each in registers)
                codes = [micro.flip_signs(words) if flips else words for words in loaded]
                left = partial(self._word, micro, starts, k)
                carried = micro.step(carried, left, codes.__getitem__)
            return carried

        def add_words(carried: Values) -> Values:
            words = self._steps // stored.steps_in_word
            if run.rows > SHORT_TILE and self._steps == GROUP:  # half of one is little code
                return b.fold(words, carried, add_word)
            for word in range(words):
                carried = add_word(word, carried)
            return carried

        return micro.sums(correction, add_words)

    def _word(self, micro: MicroKernel, starts: list[Dim], k: Dim, row: int) -> ir.Value:
        return self._load(micro.word, starts[row], k)

    def _load(self, kind: ir.Type, start: Dim, k: Dim, field: str = "") -> ir.Value:
        """From the group of activations at `start`."""
        offset = self._activations.layout.offset_in_block(k, 0, field)
        return self._activations.buffer.load_as(kind, start + offset)
