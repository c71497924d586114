from dataclasses import dataclass

from iree.compiler import ir

from kpad.encodings import SetEncodingOp
from kpad.ir.indexing import PIECEWISE, is_view
from kpad.ir.ops import COLLAPSE, EXPAND, erase_dead_ops, producer, reassociation_of, replace_op
from kpad.ir.structured import as_structured
from kpad.passes.base import Compilation, Pass
from kpad.passes.encoded_values import hoist, is_fused, retype


@dataclass(frozen=True)
class PropagateEncodings(Pass):
    """Moves encodings towards their producers, through reshapes and transposes that keep k."""

    name = "kpad-propagate-encodings"

    def run(self, module: ir.Operation, compilation: Compilation) -> None:
        for set_op in SetEncodingOp.all_in(module):
            while not is_fused(set_op) and (view := producer(set_op.source)):
                if view.name.startswith("kpad.") or not (is_view(view) or view.name in PIECEWISE):
                    break
                try:
                    dims = tuple(_source_dim(view, k) for k in set_op.encoding.reduction_dims)
                except _Blocked as reason:
                    compilation.remark(view, f"the encoding stops at {view.name}: {reason}")
                    break
                set_op = _swap(set_op, view, dims)
        erase_dead_ops(module)


class _Blocked(Exception):
    """Why an encoding cannot pass an op."""


def _source_dim(view: ir.Operation, k: int) -> int:
    if view.name == COLLAPSE:
        group, shape = reassociation_of(view)[k], view.operands[0].type.shape
        wide = [axis for axis in group if shape[axis] != 1]
        if len(wide) > 1:
            raise _Blocked(f"it merges dims {wide} of {view.operands[0].type} into k")
        return (wide or group)[-1]
    if view.name == EXPAND:
        shape = view.result.type.shape
        for source_dim, group in enumerate(reassociation_of(view)):
            if k in group and all(shape[axis] == 1 for axis in group if axis != k):
                return source_dim
        raise _Blocked(f"k is only a part of a dim of {view.operands[0].type}")
    if (structured := as_structured(view)) and structured.is_transpose:
        return structured.maps[0].index(structured.maps[-1][k])
    raise _Blocked("it is not a reshape or a transpose, and may change k")


def _swap(set_op: SetEncodingOp, view: ir.Operation, dims: tuple[int, ...]) -> SetEncodingOp:
    """set(view(x)) becomes view(set(x)). The old view stays for its other users."""
    with ir.InsertionPoint(set_op.op) as here, set_op.op.location:
        moved = SetEncodingOp.create(view.operands[0], set_op.encoding.with_reduction_dims(dims))
        encoded_view = view.clone(ip=here).operation
    encoded_view.operands[0] = moved.result
    retype(encoded_view.result, set_op.result.type)
    replace_op(set_op.op, encoded_view.result)
    hoist(moved)
    return moved
