"""Multiplies activations by weights where both are quantized in groups along k."""

from collections.abc import Callable

from iree.compiler import ir

from kpad.encodings.quantization import GROUP, WORD
from kpad.kernels.builder import Values
from kpad.kernels.dots import SIGN_BITS, Dots
from kpad.kernels.memory import Buffer
from kpad.kernels.runs import Run
from kpad.kernels.values import type_of
from kpad.symbolic import Dim


def add_groups(run: Run, sums: Buffer, places: list[Dim]) -> None:
    """Sums each group in integers, and adds it with its two scales to `sums`.

    Those stay in memory, which leaves all registers to the integers.
    """
    b, tag, problem = run.b, run.tag, run.problem
    rows, address = run.row_addresses(), run.panel_addresses()
    assert rows is not None and problem.activations is not None and problem.weights is not None
    activations, weights = problem.activations.buffer, problem.weights.buffer
    first_scale = tag.panel * GROUP * problem.weights.layout.bits // 8
    loads = _loads_in_group(problem.weights.layout.bits)
    prefetch = run.prefetcher(1, loads)
    with b.loop(run.length) as group:
        starts = [rows(row, group) for row in range(run.rows)]
        totals = iter(
            zip(
                _integer_sums(run, starts, address(group), lambda n: prefetch(group * loads + n)),
                places,
                strict=True,
            )
        )
        halves = type_of(b.i16, tag.lanes)
        scales = [
            b.from_bf16(weights.load_as(halves, address(group) + first_scale + 2 * column))
            for column in range(0, tag.panel, tag.lanes)
        ]
        for start in starts:
            row_scale = b.splat(activations.load_as(b.f32, start + GROUP), tag.lanes)
            for scale, (total, place) in zip(scales, totals, strict=False):
                scaled = b.multiply(b.convert("arith.sitofp", total, b.f32), scale)
                before = sums.load_vector(place, tag.lanes)
                sums.store_as(b.fma(scaled, row_scale, before), place, keep=run.rows > 2)


def _loads_in_group(bits: int) -> int:
    return GROUP // WORD * bits // 8


def _integer_sums(run: Run, starts: list[Dim], block: Dim, ahead: Callable[[Dim], None]) -> Values:
    """A weight's code is offset to be unsigned; a row's correction takes that out again."""
    b, tag, problem, dots = run.b, run.tag, run.problem, Dots(run.b, run.tag)
    assert problem.activations is not None and problem.weights is not None
    activations, weights, bits = (
        problem.activations.buffer,
        problem.weights.buffer,
        problem.weights.layout.bits,
    )
    width, vectors, per_load = tag.lanes, tag.tile_vectors, 8 // bits
    signed = not dots.takes(True, False)
    in_halves = bits == 4 and dots.sums_in_halves  # 16 products of 15 and 127 fit in 16 bits

    def correction(start: Dim) -> ir.Value:
        if signed and bits == 8:
            return b.constant(0, b.i32, width)
        for_int8 = b.splat(activations.load_as(b.i32, start + GROUP + 4), width)
        return for_int8 if bits == 8 else b.apply("arith.shrsi", for_int8, 4)

    def codes(loaded: ir.Value, half: int) -> ir.Value:
        if bits == 4:
            return b.apply("arith.andi", b.apply("arith.shrui", loaded, 4 * half), 0x0F0F0F0F)
        return b.apply("arith.xori", loaded, SIGN_BITS) if signed else loaded

    def step(number: Dim, carried: Values) -> Values:
        ahead(number)
        first, kind = block + number * tag.panel * WORD, type_of(b.i32, width)
        for half in range(per_load):
            loaded = (weights.load_as(kind, first + n * width * WORD) for n in range(vectors))
            columns = [codes(words, half) for words in loaded]
            prepared = [dots.prepare(words, signed) for words in columns]
            totals, carried = iter(carried), []
            for start in starts:
                word = activations.load_as(b.i32, start + (number * per_load + half) * WORD)
                if in_halves:
                    carried += [dots.add_in_halves(next(totals), x, word) for x in columns]
                else:
                    left = dots.prepare(word, True)
                    carried += [dots.add(next(totals), left, x) for x in prepared]
        return carried

    zero = b.constant(0, b.i16, 2 * width)
    totals = [zero if in_halves else correction(start) for start in starts for _ in range(vectors)]
    loads = _loads_in_group(bits)
    if run.rows <= 2:
        for number in range(loads):
            totals = step(number, totals)
    else:
        totals = b.fold(loads, totals, step)
    if not in_halves:
        return totals
    ones = b.constant(1, b.i16, 2 * width)
    return [
        b.apply("arith.addi", dots.pair_sums(total, ones), correction(starts[n // vectors]))
        for n, total in enumerate(totals)
    ]
