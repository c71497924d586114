from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from iree.compiler import ir

from kpad.encodings import SetEncodingOp, encoded_type, encoding_of
from kpad.ir.constants import constant_loader, derive_constant
from kpad.ir.ops import UNSET_ENCODING, erase_dead_ops, find_ops, producer, users
from kpad.ir.regions import copy_into_region, enclosing_region
from kpad.ir.shapes import Shapes
from kpad.ir.structured import as_structured
from kpad.passes.base import Compilation, Padding, Pass
from kpad.passes.encoded_values import drop, is_fused, readers_of, unset_for
from kpad.weights import Array, Weights


@dataclass(frozen=True)
class SettleEncodings(Pass):
    """Deals with each encoding that no dispatch writes.

    On a constant it stays, to be folded. Otherwise it is dropped, because kernels can read a
    plain operand, or, with padding=always, it becomes one copy.
    """

    name = "kpad-settle-encodings"

    padding: Padding = "auto"

    def run(self, module: ir.Operation, compilation: Compilation) -> None:
        copies: dict[tuple[ir.Value, ir.Type, ir.Block], ir.Value] = {}
        for set_op in SetEncodingOp.all_in(module):
            if is_fused(set_op):
                continue
            key = (set_op.source, set_op.result.type, set_op.op.block)
            if constant_loader(set_op.source, compilation.weights):
                _give_each_reader_a_constant(set_op, compilation.weights)
            elif self.padding != "always" or enclosing_region(set_op.op) is not None:
                drop(set_op)
            elif key in copies:
                set_op.result.replace_all_uses_with(copies[key])
            else:
                copies[key] = copy_into_region([set_op.op], Shapes()).result
        erase_dead_ops(module)
        _sink_unsets(module)


def _give_each_reader_a_constant(set_op: SetEncodingOp, weights: Weights) -> None:
    """Applies the views on the way now, so that each reader can have a layout of its own."""
    for reader, number in list(readers_of(set_op.result)):
        operand = value = reader.operands[number]
        steps: list[partial[Array]] = []
        while value != set_op.result and (view := producer(value)):
            steps.insert(0, _as_numpy(view))
            value = view.operands[0]
        encoding = encoding_of(operand.type)
        assert encoding is not None
        with ir.InsertionPoint(enclosing_region(reader) or reader), reader.location:
            constant = set_op.source
            if steps:
                plain, label = encoded_type(operand.type, None), [s.keywords for s in steps]
                constant = derive_constant(constant, _chain(steps), str(label), plain, weights)
            reader.operands[number] = SetEncodingOp.create(constant, encoding).result


def _as_numpy(view: ir.Operation) -> partial[Array]:
    if transpose := as_structured(view):
        read, written = transpose.maps
        return partial(np.transpose, axes=[read.index(index) for index in written])
    return partial(np.reshape, shape=Shapes().of(view.result))


def _chain(steps: list[partial[Array]]) -> Callable[[Array], Array]:
    def apply(array: Array) -> Array:
        for step in steps:
            array = step(array)
        return array

    return apply


def _sink_unsets(module: ir.Operation) -> None:
    """Outside a dispatch an unset would be a copy; inside its reader it is only a stride."""
    for unset in find_ops(module, UNSET_ENCODING):
        if enclosing_region(unset) is None:
            for user in users(unset.result):
                for number, operand in enumerate(user.operands):
                    if operand == unset.result and enclosing_region(user) is not None:
                        user.operands[number] = unset.operands[0]
                        unset_for(user, number)
    erase_dead_ops(module)
