"""The quantized types of GGUF files, with the same codes and scales, in kpad's order.

Q4_0 and Q8_0 are plain `Codes`. The others have more to them: further bits for each code, offsets,
two levels of scales, or a table of levels.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from iree.compiler import ir

from kpad.base.symbolic import Dim
from kpad.base.weights import Array
from kpad.encodings.formats.base import WORD, Block
from kpad.encodings.formats.fields import CODES, FACTORS, SCALES, Field
from kpad.encodings.formats.grouped import GROUP, Grouped, bits_at
from kpad.ir.lookup import look_up

HIGH, OFFSETS, OFFSET_FACTORS = "high", "offsets", "offset_factors"

_SUPER = 256  # steps of k in a record that has two levels of scales
_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_EACH_BYTE = 0x01010101


class Parts(NamedTuple):
    """Records in plain arrays. The last axis runs over the codes or the groups of each."""

    codes: Array  # uint8
    scales: Array  # f16, one for each record
    offsets: Array | None = None  # likewise
    factors: Array | None = None  # int8, by which each group multiplies the scale
    offset_factors: Array | None = None  # and the offset


@dataclass(frozen=True)
class Ggml(Grouped):
    """A weight is its level times its group's scale, plus its group's offset.

    A code's low `bits` lie as in any grouped format, and its `high_bits` likewise in their field.
    """

    label: str = ""
    high_bits: int = 0
    has_offsets: bool = False
    has_factors: bool = False
    table: tuple[int, ...] = ()  # the level of each code, if they are not evenly spaced
    scale_type: str = "f16"

    @property
    def name(self) -> str:
        return self.label

    @property
    def k_unit(self) -> int:
        return _SUPER if self.has_factors else GROUP

    @property
    def byte_bits(self) -> int:
        return 8 if self.table else self.bits + self.high_bits

    @property
    def middle(self) -> int:
        return 0 if self.has_offsets else super().middle

    @property
    def fields(self) -> dict[str, Field]:
        factors = Field("i8", self.k_unit // self.group)
        optional = [
            (HIGH, Field("i32", self.k_unit * self.high_bits // 32), self.high_bits),
            (SCALES, Field("f16"), True),
            (OFFSETS, Field("f16"), self.has_offsets),
            (FACTORS, factors, self.has_factors),
            (OFFSET_FACTORS, factors, self.has_offsets and self.has_factors and self.bits > 2),
        ]
        return {CODES: super().fields[CODES], **{name: f for name, f, has in optional if has}}

    def fits(self, in_panels: bool) -> bool:
        """High bits come only in words of four bytes."""
        return super().fits(in_panels) and not (self.k_tile and self.high_bits)

    def records(self, parts: Parts) -> Array:
        records = np.empty(parts.codes.shape[:-1], self.record)
        records[CODES], records[SCALES] = self.words(parts.codes & self._mask), parts.scales
        if self.high_bits:
            records[HIGH] = self._high.words(parts.codes >> self.bits)
        if self.has_offsets:
            records[OFFSETS] = parts.offsets
        if parts.factors is not None:
            records[FACTORS] = parts.factors.view(np.uint8)
        if self._factors_share_a_byte:
            assert parts.offset_factors is not None
            records[FACTORS] |= parts.offset_factors.view(np.uint8) << 4
        elif OFFSET_FACTORS in self.fields:
            records[OFFSET_FACTORS] = parts.offset_factors
        return records

    def encode(self, values: Array) -> Array:
        raise ValueError(f"kpad does not round weights to {self.name}; it takes them from GGUF")

    def decode(self, records: Array) -> Array:
        codes = self.codes_of(records)
        if self.high_bits:
            codes |= self._high.unpacked(records[HIGH]) << self.bits
        codes = codes.reshape(*records.shape, -1, self.group)
        table = self.table or range(-self.middle, (1 << self.byte_bits) - self.middle)
        values = np.array(table, np.float32)[codes]
        values *= self._numbers(records, SCALES)[..., None]
        if self.has_offsets:
            values += self._numbers(records, OFFSETS)[..., None]
        return values.reshape(*records.shape[:-1], -1)

    def scale(self, block: Block, k: Dim) -> ir.Value:
        return self._number(block, k, SCALES)

    def offset(self, block: Block, k: Dim) -> ir.Value:
        return self._number(block, k, OFFSETS)

    def code_bytes(self, block: Block, k: Dim) -> ir.Value:
        b, codes = block.b, super().code_bytes(block, k)
        if self.table:
            return block.look_up([level + self.middle for level in self.table], codes)
        if not self.high_bits:
            return codes
        words, shift = block.load(HIGH, k, "i32"), self._high.shift_in_byte(block, k)
        high = bits_at(b, words, shift, ((1 << self.high_bits) - 1) * _EACH_BYTE)
        return b.apply("arith.ori", codes, b.apply("arith.shli", high, self.bits))

    def code(self, block: Block, k: Dim) -> ir.Value:
        """The steps of a word share the work of putting its bytes together."""
        if not (self.table or self.high_bits):
            return super().code(block, k)
        return bits_at(block.b, self.code_bytes(block, k), block.integer(k % WORD * 8), 255)

    def levels(self, block: Block, first: Dim) -> Callable[[Dim], ir.Value]:
        if not self.has_offsets:
            return super().levels(block, first)
        b, scale, offset = block.b, self.scale(block, first), self.offset(block, first)
        return lambda k: b.fma(b.convert("arith.sitofp", self.code(block, k), b.f32), scale, offset)

    def widen(self, block: Block, k: Dim) -> ir.Value:
        b = block.b
        byte = b.convert("arith.extui", block.load("", k, "i8"), b.i32)
        code = bits_at(b, byte, self.shift_in_byte(block, k), self._mask)
        if self.high_bits:
            shift = block.integer(
                k % WORD * 8 + k % (32 // self.high_bits) // WORD * self.high_bits
            )
            high = bits_at(b, block.load(HIGH, k, "i32"), shift, (1 << self.high_bits) - 1)
            code = b.apply("arith.ori", code, b.apply("arith.shli", high, self.bits))
        level = (
            look_up(b, self.table, code) if self.table else b.apply("arith.subi", code, self.middle)
        )
        scaled = b.multiply(b.convert("arith.sitofp", level, b.f32), self.scale(block, k))
        return b.add(scaled, self.offset(block, k)) if self.has_offsets else scaled

    @property
    def _high(self) -> Grouped:
        """Packs the high bits."""
        return Grouped(bits=self.high_bits)

    @property
    def _factors_share_a_byte(self) -> bool:
        return self.has_offsets and self.has_factors and OFFSET_FACTORS not in self.fields

    def _numbers(self, records: Array, field: str) -> Array:
        """The scale or the offset of each group, as f32."""
        numbers: Array = records[field].astype(np.float32)
        if self._factors_share_a_byte:
            numbers = numbers * (
                records[FACTORS] & 15 if field == SCALES else records[FACTORS] >> 4
            )
        elif self.has_factors:
            numbers = numbers * records[_FACTORS_OF[field]].view(np.int8)
        return numbers

    def _number(self, block: Block, k: Dim, field: str) -> ir.Value:
        """Emits the scale or the offset of step k, as f32."""
        b, number = block.b, block.b.to_f32(block.load(field, k, "f16"))
        if not self.has_factors:
            return number
        own = FACTORS if self._factors_share_a_byte else _FACTORS_OF[field]
        factor = b.convert("arith.extsi", block.load(own, k, "i8"), b.i32)
        if self._factors_share_a_byte:
            factor = bits_at(b, factor, 0 if field == SCALES else 4, 15)
        return b.multiply(number, b.convert("arith.sitofp", factor, b.f32))


_FACTORS_OF = {SCALES: FACTORS, OFFSETS: OFFSET_FACTORS}

ALL_GGML = [
    Ggml(label="q4_1", bits=4, has_offsets=True),
    Ggml(label="q5_0", bits=4, high_bits=1),
    Ggml(label="q5_1", bits=4, high_bits=1, has_offsets=True),
    Ggml(label="q2_k", bits=2, group=16, has_offsets=True, has_factors=True),
    Ggml(label="q3_k", bits=2, high_bits=1, group=16, has_factors=True),
    Ggml(label="q4_k", bits=4, has_offsets=True, has_factors=True),
    Ggml(label="q5_k", bits=4, high_bits=1, has_offsets=True, has_factors=True),
    Ggml(label="q6_k", bits=4, high_bits=2, group=16, has_factors=True),
    Ggml(label="iq4_nl", bits=4, table=_IQ4_LEVELS),
    Ggml(label="iq4_xs", bits=4, table=_IQ4_LEVELS, has_factors=True),
]
