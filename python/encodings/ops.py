"""Typed wrappers for the dialect's ops."""

from dataclasses import dataclass
from typing import ClassVar, Self

from iree.compiler import ir

from kpad.encodings.interfaces import Encoding
from kpad.encodings.registry import encoded_type, encoding_of
from kpad.ir.ops import PACKED, SET_ENCODING, UNSET_ENCODING, find_ops


@dataclass(frozen=True)
class _EncodingOp:
    name: ClassVar[str]

    op: ir.Operation

    @classmethod
    def all_in(cls, root: ir.Operation) -> list[Self]:
        return [cls(op) for op in find_ops(root, cls.name)]

    @property
    def source(self) -> ir.Value:
        return self.op.operands[0]

    @property
    def result(self) -> ir.Value:
        return self.op.result

    @property
    def encoding(self) -> Encoding:
        encoding = encoding_of(self.result.type) or encoding_of(self.source.type)
        assert encoding is not None
        return encoding


class SetEncodingOp(_EncodingOp):
    """The same elements, stored as the encoding says."""

    name = SET_ENCODING

    @classmethod
    def create(cls, source: ir.Value, encoding: Encoding) -> Self:
        result = encoded_type(source.type, encoding)
        return cls(ir.Operation.create(cls.name, [result], [source]).operation)


class UnsetEncodingOp(_EncodingOp):
    """The same elements, as a plain tensor."""

    name = UNSET_ENCODING

    @classmethod
    def create(cls, source: ir.Value) -> Self:
        result = encoded_type(source.type, None)
        return cls(ir.Operation.create(cls.name, [result], [source]).operation)


class PackedOp(_EncodingOp):
    """An encoded tensor, given by its storage. Moves no data."""

    name = PACKED

    @classmethod
    def create(cls, storage: ir.Value, encoded: ir.Type) -> Self:
        return cls(ir.Operation.create(cls.name, [encoded], [storage]).operation)
