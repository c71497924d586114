"""What a dispatch region takes from outside, and what makes two regions the same kernel."""

from collections.abc import Hashable
from dataclasses import dataclass

from iree.compiler import ir

from kpad.ir.constants import splat_of
from kpad.ir.ops import find_ops, is_tensor, values_read_by
from kpad.ir.shapes import Shapes
from kpad.symbolic import Dim, symbols_of


@dataclass(frozen=True)
class Interface:
    symbols: list[str]  # of the dynamic sizes
    scalars: list[ir.Value]
    tensors: list[ir.Value]
    fingerprint: Hashable

    @classmethod
    def of(cls, region: ir.Operation, shapes: Shapes) -> "Interface":
        ops = find_ops(region)
        dims: list[Dim] = []
        numbers: dict[ir.Value, int] = {}
        parts: list[Hashable] = []

        def note(value: ir.Value) -> Hashable:
            numbers[value] = len(numbers)
            dims.extend(shape := shapes.of(value))
            return value.type, shape

        scalars, tensors = [], []
        for value in values_read_by(region):
            constant, number = splat_of(value), None
            if constant is None and isinstance(value.type, ir.IndexType):
                dims.append(number := shapes.number(value))
            elif constant is None:
                (tensors if is_tensor(value) else scalars).append(value)
            parts.append((note(value), constant, number))
        for op in ops:
            arguments = [
                value for part in op.regions for block in part for value in block.arguments
            ]
            parts.append(
                (
                    op.name,
                    tuple(
                        (name, op.attributes[name])
                        for name in op.attributes
                        if name != "kpad.notes"
                    ),
                    tuple(numbers[value] for value in op.operands),
                    tuple(map(note, [*op.results, *arguments])),
                )
            )
        return cls(sorted(symbols_of(*dims)), scalars, tensors, tuple(parts))
