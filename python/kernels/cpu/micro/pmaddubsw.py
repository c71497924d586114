"""x86's vpmaddubsw, which multiplies unsigned by signed bytes and adds neighbours in 16 bits.

Whole bytes would saturate it. With 4-bit codes, a lane's 16 products of at most 15 x 127 fit.
"""

from collections.abc import Callable

from iree.compiler import ir

from kpad.ir.assembly import intrinsic
from kpad.kernels.core.builder import Values
from kpad.kernels.cpu.micro.pmaddwd import Pmaddwd
from kpad.kernels.cpu.micro.table import Factor, register

_BY_LANES = {8: "llvm.x86.avx2.pmadd.ub.sw", 16: "llvm.x86.avx512.pmaddubs.w.512"}


@register
class Pmaddubsw(Pmaddwd):
    name = "pmaddubsw"
    operands = ("int4",)
    speed = 2

    @classmethod
    def takes_signs(cls, left_signed: bool, right_signed: bool) -> bool:
        return left_signed and not right_signed

    def sums(self, start: Callable[[int], ir.Value], loop: Callable[[Values], Values]) -> Values:
        """The accumulators have two 16-bit lanes for each column, which are added at the end."""
        b = self.b
        halves = loop([b.constant(0, b.i16, 2 * b.width)] * (self.rows * self.vectors))
        ones = b.constant(1, b.i16, 2 * b.width)
        return [
            b.apply("arith.addi", self.pair_sums(total, ones), start(n // self.vectors))
            for n, total in enumerate(halves)
        ]

    def scaled_sums(
        self,
        start: Callable[[int], ir.Value],
        loop: Callable[[Values], Values],
        factors: Callable[[], Values],
    ) -> Values:
        """A start fits in a column's first 16-bit lane, and the factors take the ones' place."""
        b = self.b
        starts = (b.apply("arith.andi", start(row), 0xFFFF) for row in range(self.rows))
        halves = loop([b.reinterpret(x, b.i16) for x in starts for _ in range(self.vectors)])
        twice = list(map(b.in_both_halves, factors()))
        return [self.pair_sums(total, twice[n % self.vectors]) for n, total in enumerate(halves)]

    def prepare(self, words: ir.Value, signed: bool) -> Factor:
        return [words]

    def add(self, total: ir.Value, left: Factor, right: Factor) -> ir.Value:
        b = self.b
        operands = (b.reinterpret(b.splat(x, b.width), b.i8) for x in (*right, *left))
        return b.apply("arith.addi", total, intrinsic(_BY_LANES[b.span], total.type, *operands))
