"""Activations that a kernel rounds to int8 as it writes them, in groups along each row."""

from collections.abc import Callable
from dataclasses import dataclass

from iree.compiler import ir
from iree.compiler.dialects import arith

from kpad.encodings.formats.fields import CODES, CORRECTIONS, SCALES, Field, Fielded
from kpad.encodings.formats.grouped import GROUP
from kpad.ir.arithmetic import Arithmetic


@dataclass(frozen=True)
class QuantizedRows(Fielded):
    """Signed codes, their scale, and -128 times their sum.

    That correction takes the offset of unsigned weights out of a dot product.
    """

    @property
    def name(self) -> str:
        return "int8"

    @property
    def k_unit(self) -> int:
        return GROUP

    @property
    def fields(self) -> dict[str, Field]:
        return {CODES: Field("i8", GROUP), SCALES: Field("f32"), CORRECTIONS: Field("i32")}

    def fits(self, in_panels: bool) -> bool:
        return not in_panels

    def narrow(self, b: Arithmetic, x: ir.Value, write: Callable[[str, ir.Value], None]) -> None:
        rounded, scale = emit_rounding(b, x, 127)
        write(CODES, b.convert("arith.trunci", rounded, b.i8))
        write(SCALES, scale)
        write(CORRECTIONS, b.apply("arith.muli", b.across_lanes("arith.addi", rounded), -128))


def emit_rounding(b: Arithmetic, x: ir.Value, most: int) -> tuple[ir.Value, ir.Value]:
    """Emits codes from `-most` to `most`, in the low bits of i32 lanes, and their scale.

    The other bits wrap away from 128 times a sum of 32 lanes. A NaN or an infinity makes the scale
    one too, and so reaches the result.
    """
    magnitudes = b.convert("arith.bitcast", b.apply("math.absf", x), b.i32)
    largest = b.convert("arith.bitcast", b.across_lanes("arith.maxsi", magnitudes), b.f32)
    is_tiny = b.compare(arith.CmpFPredicate.OLT, largest, most * 1e-37)
    inverse = b.select(is_tiny, 0.0, b.apply("arith.divf", float(most), largest))
    # Adding this rounds to the nearest integer.
    rounded = b.convert("arith.bitcast", b.fma(x, inverse, 1.5 * 2**23), b.i32)
    return rounded, b.apply("arith.mulf", largest, 1 / most)


QUANTIZED_ROWS = QuantizedRows()
