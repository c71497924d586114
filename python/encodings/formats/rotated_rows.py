"""Activations that a kernel rotates and rounds as it writes them, for rotated weights."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from iree.compiler import ir

from kpad.encodings.formats.fields import CODES, CORRECTIONS, SCALES, Field
from kpad.encodings.formats.grouped import GROUP
from kpad.encodings.formats.quantized_rows import QuantizedRows, emit_rounding
from kpad.encodings.formats.rotation import LENGTHS, emit_rotation
from kpad.ir.arithmetic import Arithmetic

GROUP_CORRECTIONS = "group_corrections"


@dataclass(frozen=True)
class RotatedRows(QuantizedRows):
    """Bytes also have -8 times the sum of each 32 codes, which serves 4-bit weights.

    16 bits are for instructions that would widen bytes anyway. Of each four such codes, the even
    ones come first, as those instructions take them.
    """

    bits: int = 8
    steps: int = 256

    @property
    def name(self) -> str:
        return f"int{self.bits}-r{self.steps}"

    @property
    def k_unit(self) -> int:
        return self.steps

    @property
    def fields(self) -> dict[str, Field]:
        fields = {**super().fields, CODES: Field(f"i{self.bits}", self.steps)}
        if self.bits == 8:
            fields[GROUP_CORRECTIONS] = Field("i32", self.steps // GROUP)
        return fields

    def narrow(self, b: Arithmetic, x: ir.Value, write: Callable[[str, ir.Value], None]) -> None:
        rounded, scale = emit_rounding(b, emit_rotation(b, x), (1 << self.bits - 1) - 1)
        codes = b.convert("arith.trunci", rounded, ir.IntegerType.get_signless(self.bits))
        lanes = np.arange(self.steps)
        if self.bits == 16:
            codes = b.shuffle(codes, codes, lanes.reshape(-1, 2, 2).swapaxes(1, 2).ravel().tolist())
        write(CODES, codes)
        write(SCALES, scale)
        if self.bits == 8:
            rounded = _group_sums(b, rounded, self.steps)
            scaled = b.apply("arith.muli", rounded, -128)
            write(GROUP_CORRECTIONS, b.apply("arith.shrsi", scaled, 4))
        write(CORRECTIONS, b.apply("arith.muli", b.across_lanes("arith.addi", rounded), -128))


def _group_sums(b: Arithmetic, x: ir.Value, steps: int) -> ir.Value:
    groups = steps // GROUP
    while steps > groups:
        halves = np.arange(steps).reshape(groups, 2, -1).swapaxes(0, 1).reshape(2, -1)
        x = b.apply("arith.addi", *(b.shuffle(x, x, half.tolist()) for half in halves))
        steps //= 2
    return x


ALL_ROTATED_ROWS = [RotatedRows(bits=bits, steps=steps) for bits in (8, 16) for steps in LENGTHS]
