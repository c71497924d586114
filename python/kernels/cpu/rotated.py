"""Multiplies rotated activations by rotated weights, summing each record as integers.

The sums are exact, so a row's result does not depend on the tile or on the way that 4-bit codes
meet their factors.
"""

from collections.abc import Callable
from functools import partial

from iree.compiler import ir

from kpad.base.symbolic import Dim
from kpad.encodings.formats import GROUP, WORD, Rotated, RotatedRows
from kpad.encodings.formats.fields import CODES, CORRECTIONS, SCALES
from kpad.encodings.formats.rotated_rows import GROUP_CORRECTIONS
from kpad.kernels.core.builder import Values
from kpad.kernels.core.memory import Buffer
from kpad.kernels.cpu.groups import SHORT_TILE, Groups, Register
from kpad.kernels.cpu.micro import MicroKernel
from kpad.kernels.cpu.micro.table import Factor
from kpad.kernels.cpu.packing import Panels
from kpad.kernels.cpu.runs import Run
from kpad.kernels.cpu.tiles import unrolled_fold

# Gives one of a tile's registers of weights, at a step of the record.
_Right = Callable[[Dim, int], ir.Value]


def add_rotated(
    run: Run, sums: Buffer, places: list[Dim], totals: Buffer, copy: Panels | None
) -> None:
    """Adds a run to the tile's vectors, which lie at `places` in `sums`.

    `totals` has room for a tile of integers. 4-bit weights are read from the bytes that
    `copy_bytes` has left, if any.
    """
    records = _Records(run, sums, places, totals, copy)
    with run.b.loop(run.length) as block:
        records.add_block(block, run.problem.unit)


def copy_bytes(run: Run, copy: Panels) -> None:
    """Makes each 4-bit code of a run a byte: 128 plus its level times its factor.

    Two bytes are multiplied in one 16-bit lane, since no result carries into its neighbour.
    """
    b, weights, address = run.b, run.problem.weights, run.panel_addresses()
    assert weights is not None and isinstance(weights.layout.format, Rotated)
    stored, is_signed = weights.layout.format, run.takes_signed_codes
    with b.loop(run.length) as block, b.loop(stored.group // GROUP) as group:
        first = (run.done + block) * stored.group
        for column in run.columns:
            register = Register(weights, address(block), column, run.tag)
            factor = b.in_both_halves(stored.factor(register, group * GROUP))
            offset = b.apply("arith.muli", factor, -stored.middle * 0x0101)
            offset = b.apply("arith.addi", offset, 0x8080)
            for k in (group * GROUP + n for n in range(0, GROUP, WORD)):
                codes = b.reinterpret(stored.code_bytes(register, k), b.i16)
                scaled = b.apply("arith.addi", b.apply("arith.muli", codes, factor), offset)
                scaled = b.apply("arith.xori", scaled, 0x8080) if is_signed else scaled
                place = run.tile.local_panel, (first + k) // WORD, column
                copy.store(b.reinterpret(scaled, b.f32), *place)


class _Records(Groups):
    format: Rotated

    def __init__(
        self, run: Run, sums: Buffer, places: list[Dim], totals: Buffer, copy: Panels | None
    ) -> None:
        super().__init__(run, sums, places)
        activations = run.problem.activations
        assert activations is not None and isinstance(activations.layout.format, RotatedRows)
        self._activations, self._totals, self._copy = activations, totals, copy
        self._is_wide = activations.layout.format.bits == 16
        self._micro = self._micro_for(range(run.rows))

    def add_block(self, block: Dim, steps: int) -> None:
        b, across = self.b, self.run.tag.tile_vectors
        is_bytes = self._copy or not self.format.has_factors
        products = (
            b.multiply(
                b.convert("arith.sitofp", total, b.f32),
                self._load(b.f32, block, number // across, 0, SCALES),
            )
            for number, total in enumerate(
                self._byte_sums(block) if is_bytes else self._scaled_sums(block)
            )
        )
        self.add_products((products, self.scales(block, 0)))

    def _byte_sums(self, block: Dim) -> Values:
        """The bytes stand 128 above their values. A signed instruction gets them flipped."""
        b, run, micro, codes = self.b, self.run, self._micro, self._codes(block)

        def start(row: int) -> ir.Value:
            if micro.right_signed:
                return b.constant(0, b.i32, b.width)
            return b.splat(self._load(b.i32, block, row, 0, CORRECTIONS), b.width)

        def right(k: Dim, n: int) -> ir.Value:
            if not self._copy:
                return micro.flip_signs(codes(k, n)) if micro.right_signed else codes(k, n)
            word = ((run.done + block) * self.format.group + k) // WORD
            return b.reinterpret(self._copy.load(run.tile.local_panel, word, run.columns[n]), b.i32)

        loop = partial(self._add_words, block, range(run.rows), 0, self.format.group, right)
        return micro.sums(start, loop)

    def _scaled_sums(self, block: Dim) -> Values:
        """Unpacking takes registers, so a tile that is meant for a copy goes in two halves."""
        b, rows, across = self.b, self.run.rows, self.run.tag.tile_vectors
        places = [n * b.step for n in range(rows * across)]
        for place in places:
            self._totals.store_vector(b.constant(0, b.i32, b.width), place)
        cut = rows if rows <= self.run.micro.tile_rows(rows, unpacks=True) else rows // 2
        with b.loop(self.format.group // GROUP) as number:
            for own in filter(None, [range(cut), range(cut, rows)]):
                parts = self._group_sums(block, number, own)
                for part, place in zip(parts, places[own.start * across :], strict=False):
                    total = b.apply("arith.addi", self._totals.load_vector(place), part)
                    self._totals.store_vector(total, place, keep=rows > SHORT_TILE)
        return list(map(self._totals.load_vector, places))

    def _group_sums(self, block: Dim, number: Dim, rows: range) -> Values:
        """Those of one group, times its factors."""
        b, first = self.b, number * GROUP

        def start(row: int) -> ir.Value:
            return b.splat(self._load(b.i32, block, rows[row], first, GROUP_CORRECTIONS), b.width)

        loop = partial(self._add_words, block, rows, first, GROUP, self._codes(block))
        return self._micro_for(rows).scaled_sums(start, loop, partial(self._factors, block, number))

    def _add_words(
        self, block: Dim, rows: range, first: Dim, steps: int, right: _Right, carried: Values
    ) -> Values:
        micro, in_word = self._micro_for(rows), self.format.steps_in_word

        def left(k: Dim, row: int) -> Factor:
            return self._left(block, k, rows[row])

        def add_word(word: Dim, carried: Values) -> Values:
            start = first + word * in_word
            if rows.start == 0:
                self.prefetch(block, start)
            for k in (start + n for n in range(0, in_word, micro.k_step)):
                loaded = (right(k, n) for n in range(len(micro.columns)))
                factors = [micro.prepare(words, micro.right_signed) for words in loaded]
                carried = micro.multiply(carried, partial(left, k), factors.__getitem__)
            return carried

        # Flipping signs takes registers, which a second word in each turn would spill.
        at_once = in_word if micro.right_signed else max(2 * WORD, in_word)
        words = (GROUP if self.run.rows <= SHORT_TILE else at_once) // in_word
        return unrolled_fold(self.b, steps // in_word, carried, add_word, unrolled=words)

    def _micro_for(self, rows: range) -> MicroKernel:
        run, is_signed = self.run, self.run.takes_signed_codes
        return run.micro(run.b, len(rows), run.tag.tile_vectors, right_signed=is_signed)

    def _codes(self, block: Dim) -> _Right:
        registers = self.registers(block, self.run.register_columns(self._micro))
        return lambda k, n: self.format.code_bytes(registers[n], k)

    def _factors(self, block: Dim, group: Dim) -> Values:
        registers = self.registers(block, self.run.columns)
        return [self.format.factor(each, group * GROUP) for each in registers]

    def _left(self, block: Dim, k: Dim, row: int) -> Factor:
        b, micro = self.b, self._micro
        if not self._is_wide:
            return micro.prepare(self._load(micro.word, block, row, k, CODES), True)
        words = (self._load(b.i32, block, row, k + n, CODES) for n in (0, WORD // 2))
        return [b.reinterpret(b.splat(word, b.width), b.i16) for word in words]

    def _load(self, kind: ir.Type, block: Dim, row: int, k: Dim, field: str) -> ir.Value:
        assert self.rows is not None
        offset = self._activations.layout.offset_in_block(k, 0, field)
        return self._activations.buffer.load_as(kind, self.rows(row, block) + offset)
