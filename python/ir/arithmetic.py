"""Builds constants, conversions, comparisons and arithmetic, for scalars and vectors alike.

The ops go at the current insertion point. A scalar beside a vector is broadcast, and a Python
number takes the type of the values beside it. `Scalar` adds signs and operators to this.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from iree.compiler import ir
from iree.compiler.dialects import arith, llvm, vector

from kpad.base.symbolic import Dim
from kpad.ir.ops import element_type
from kpad.ir.value_types import is_scalable, is_vector, lanes_in, type_of, width_of

Operand: TypeAlias = ir.Value | float

_REDUCTIONS = {
    "arith.addf": vector.CombiningKind.ADD,
    "arith.addi": vector.CombiningKind.ADD,
    "arith.maximumf": vector.CombiningKind.MAXIMUMF,
    "arith.maxnumf": vector.CombiningKind.MAXNUMF,
    "arith.minimumf": vector.CombiningKind.MINIMUMF,
    "arith.maxsi": vector.CombiningKind.MAXSI,
    "arith.maxui": vector.CombiningKind.MAXUI,
    "arith.minsi": vector.CombiningKind.MINSI,
    "arith.minui": vector.CombiningKind.MINUI,
    "arith.ori": vector.CombiningKind.OR,
}


class Arithmetic:
    """Constants come from `literal`, and ops from `create`. A kernel's builder overrides both."""

    index_type = property(lambda _: ir.IndexType.get())
    bool_type = property(lambda _: ir.IntegerType.get_signless(1))
    i8 = property(lambda _: ir.IntegerType.get_signless(8))
    i16 = property(lambda _: ir.IntegerType.get_signless(16))
    i32 = property(lambda _: ir.IntegerType.get_signless(32))
    i64 = property(lambda _: ir.IntegerType.get_signless(64))
    f32 = property(lambda _: ir.F32Type.get())
    pointer = property(lambda _: ir.Type.parse("!llvm.ptr"))

    def literal(self, attribute: ir.Attribute) -> ir.Value:
        kind = attribute.type
        return ir.Operation.create("arith.constant", [kind], [], {"value": attribute}).result

    def create(
        self, name: str, kind: ir.Type, values: list[ir.Value], attributes: dict[str, ir.Attribute]
    ) -> ir.Value:
        """Creates one op, whose operands all have the same width."""
        return ir.Operation.create(name, [kind], values, attributes).result

    def constant(self, number: float, element: ir.Type, width: Dim = 1) -> ir.Value:
        scalar = _attribute(number, element)
        if width == 1:
            return self.literal(scalar)
        return self.literal(ir.DenseElementsAttr.get_splat(type_of(element, width), scalar))

    def steps(self, width: Dim, stride: int, element: ir.Type) -> ir.Value:
        """Returns the vector [0, stride, 2 * stride, ...]."""
        if not isinstance(width, int):
            bits = self.i64 if element == self.index_type else element
            lanes = llvm.intr_stepvector(type_of(bits, width))
            lanes = lanes if bits == element else self.index_cast(lanes, element)
            return lanes if stride == 1 else self.apply("arith.muli", lanes, stride)
        numbers = [_attribute(lane * stride, element) for lane in range(width)]
        return self.literal(ir.DenseElementsAttr.get(numbers, type=type_of(element, width)))

    def splat(self, value: ir.Value, width: Dim) -> ir.Value:
        if width == 1 or is_vector(value):
            return value
        return vector.broadcast(type_of(value.type, width), value)

    def apply(
        self,
        name: str,
        *operands: Operand,
        result: ir.Type | None = None,
        attributes: Mapping[str, ir.Attribute] | None = None,
    ) -> ir.Value:
        """Builds any elementwise op by its name.

        Numbers, and by default the result, take the element type of the last value.
        """
        types = [operand.type for operand in operands if isinstance(operand, ir.Value)]
        vectors = [kind for kind in types if isinstance(kind, ir.VectorType)]
        width = lanes_in(vectors[0]) if vectors else 1
        element = types[-1].element_type if isinstance(types[-1], ir.VectorType) else types[-1]
        values = list(operands)
        if len(vectors or types) < len(operands):  # Some are numbers, or scalars beside a vector.
            values = [self._as_value(operand, element, width) for operand in operands]
        return self.create(name, type_of(result or element, width), values, dict(attributes or {}))

    def add(self, a: Operand, b: Operand) -> ir.Value:
        return self.apply("arith.addf", a, b)

    def subtract(self, a: Operand, b: Operand) -> ir.Value:
        return self.apply("arith.subf", a, b)

    def multiply(self, a: Operand, b: Operand) -> ir.Value:
        return self.apply("arith.mulf", a, b)

    def divide(self, a: Operand, b: Operand) -> ir.Value:
        return self.apply("arith.divf", a, b)

    def fma(self, a: Operand, b: Operand, c: Operand) -> ir.Value:
        return self.apply("vector.fma" if width_of(a, b, c) != 1 else "math.fma", a, b, c)

    def polynomial(self, x: ir.Value, coefficients: Sequence[float]) -> ir.Value:
        """Evaluates one of degree 1 or more, whose coefficients are in ascending powers."""
        result: Operand = coefficients[-1]
        for coefficient in reversed(coefficients[:-1]):
            result = self.fma(result, x, coefficient)
        return result

    def select(self, condition: ir.Value, a: Operand, b: Operand) -> ir.Value:
        return self.apply("arith.select", condition, a, b)

    def compare(self, predicate: arith.CmpFPredicate, a: Operand, b: Operand) -> ir.Value:
        return self._compare("arith.cmpf", predicate, a, b)

    def compare_integers(self, predicate: arith.CmpIPredicate, a: Operand, b: Operand) -> ir.Value:
        return self._compare("arith.cmpi", predicate, a, b)

    def at_least(self, x: ir.Value, bound: Operand) -> ir.Value:
        """Takes the larger in one instruction. A NaN in `x` stays; one in `bound` is ignored."""
        return self.select(self.compare(arith.CmpFPredicate.OGT, bound, x), bound, x)

    def at_most(self, x: ir.Value, bound: Operand) -> ir.Value:
        return self.select(self.compare(arith.CmpFPredicate.OLT, bound, x), bound, x)

    def convert(self, name: str, x: ir.Value, element: ir.Type) -> ir.Value:
        return self.apply(name, x, result=element)

    def index_cast(self, x: ir.Value, element: ir.Type) -> ir.Value:
        return self.convert("arith.index_cast", x, element)

    def to_f32(self, x: ir.Value) -> ir.Value:
        return x if element_type(x) == self.f32 else self.convert("arith.extf", x, self.f32)

    def from_bf16(self, bits: ir.Value) -> ir.Value:
        wide = self.apply("arith.shli", self.convert("arith.extui", bits, self.i32), 16)
        return self.convert("arith.bitcast", wide, self.f32)

    def to_bf16(self, x: ir.Value) -> ir.Value:
        """Rounds an f32 to the nearest bf16, with ties to even, and returns its bits."""
        bits = self.convert("arith.bitcast", x, self.i32)
        is_odd = self.apply("arith.andi", self.apply("arith.shrui", bits, 16), 1)
        rounded = self.apply("arith.addi", self.apply("arith.addi", bits, is_odd), 0x7FFF)
        rounded = self.select(self.compare(arith.CmpFPredicate.UNO, x, x), 0x7FC00000, rounded)
        return self.convert("arith.trunci", self.apply("arith.shrui", rounded, 16), self.i16)

    def reinterpret(self, x: ir.Value, element: ir.Type) -> ir.Value:
        """Returns the same bits as a vector of another element type, and so of another width."""
        width = width_of(x) * element_type(x).width // element.width
        return vector.bitcast(type_of(element, width), x)

    def in_both_halves(self, x: ir.Value) -> ir.Value:
        """Turns each lane of i32 into two of i16, which both have its low bits."""
        low, high = self.apply("arith.andi", x, 0xFFFF), self.apply("arith.shli", x, 16)
        return self.reinterpret(self.apply("arith.ori", low, high), self.i16)

    def shuffle(self, a: ir.Value, b: ir.Value, lanes: Sequence[int]) -> ir.Value:
        return vector.shuffle(a, b, list(lanes))

    def across_lanes(self, name: str, x: ir.Value) -> ir.Value:
        """Combines the lanes with a binary op, in any order."""
        if is_scalable(width_of(x)):
            order = arith.FastMathFlags.reassoc if name == "arith.addf" else None
            return vector.reduction(element_type(x), _REDUCTIONS[name], x, fastmath=order)
        return self._fold_lanes(lambda a, b: self.apply(name, a, b), x)

    def largest_lane(self, x: ir.Value) -> ir.Value:
        """Returns the largest of the lanes, none of which may be NaN."""
        if is_scalable(width_of(x)):
            return self.across_lanes("arith.maxnumf", x)
        return self._fold_lanes(self.at_least, x)

    def _as_value(self, operand: Operand, element: ir.Type, width: Dim) -> ir.Value:
        if isinstance(operand, ir.Value):
            return self.splat(operand, width)
        return self.constant(operand, element, width)

    def _fold_lanes(
        self, combine: Callable[[ir.Value, ir.Value], ir.Value], x: ir.Value
    ) -> ir.Value:
        if not is_vector(x):
            return x
        if (size := x.type.shape[0]).bit_count() > 1 or size == 1:  # It cannot be halved to two.
            if size == 1:
                return vector.extract(x, [], [0])
            cut = 1 << size.bit_length() - 1
            parts = (self.shuffle(x, x, lanes) for lanes in (range(cut), range(cut, size)))
            return combine(*(self._fold_lanes(combine, part) for part in parts))
        while (half := x.type.shape[0] // 2) > 1:
            x = combine(*(self.shuffle(x, x, range(n, n + half)) for n in (0, half)))
        return combine(*(vector.extract(x, [], [n]) for n in (0, 1)))

    def _compare(self, name: str, predicate: int, a: Operand, b: Operand) -> ir.Value:
        number = ir.IntegerAttr.get(self.i64, int(predicate))
        return self.apply(name, a, b, result=self.bool_type, attributes={"predicate": number})


ARITHMETIC = Arithmetic()


def index_constant(number: int) -> ir.Value:
    return ARITHMETIC.constant(number, ir.IndexType.get())


def _attribute(number: float, element: ir.Type) -> ir.Attribute:
    """An integer wraps around to the type's bits, so an unsigned one may be given."""
    if isinstance(element, ir.FloatType):
        return ir.FloatAttr.get(element, float(number))
    half = 1 << (63 if isinstance(element, ir.IndexType) else element.width - 1)
    return ir.IntegerAttr.get(element, (int(number) + half) % (2 * half) - half)
