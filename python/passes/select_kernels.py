from dataclasses import dataclass

from iree.compiler import ir

from kpad.ir.attention import attention_in
from kpad.ir.constants import constant_loader
from kpad.ir.contraction import Roles, contractions_in, roles_of
from kpad.ir.indexing import any_position, follow, is_view
from kpad.ir.kernel_tag import KernelTag, set_tag
from kpad.ir.ops import REGION, SET_ENCODING, element_type, find_ops, producer
from kpad.ir.regions import is_inside, region_ops, region_value
from kpad.ir.shapes import Shapes
from kpad.ir.structured import Structured
from kpad.passes.base import Compilation, Pass
from kpad.passes.fusability import is_native
from kpad.passes.schedules import attention_schedule, matmul_schedule
from kpad.targets import VectorUnit, find_target
from kpad.weights import Weights


@dataclass(frozen=True)
class SelectKernels(Pass):
    """Tags each dispatch region that kpad can generate with a kernel and a schedule."""

    name = "kpad-select-kernels"

    target: str = "cpu"

    def run(self, module: ir.Operation, compilation: Compilation) -> None:
        target = find_target(self.target)
        vectors = target.vectors
        for region in find_ops(module, REGION) if vectors else []:
            assert vectors is not None
            if tag := _select(region, vectors, compilation.weights):
                set_tag(region, tag.for_target(target))


def _select(region: ir.Operation, vectors: VectorUnit, weights: Weights) -> KernelTag | None:
    ops, shapes = region_ops(region), Shapes()
    scalars = ("arith.constant", "arith.addi", "arith.subi", "arith.muli", "tensor.dim")
    if len(region.results) != 1 or not all(op.name in scalars or is_native(op) for op in ops):
        return None
    if attention_in(region, shapes):
        return attention_schedule(vectors)
    contractions = contractions_in(region)
    if not contractions:
        return KernelTag("rows", vectors.lanes)
    contraction, *others = contractions
    result = contraction.op.result
    landings = follow(ops, result, any_position(shapes.of(result), "e"), shapes)
    if others or region_value(region) not in landings:
        return None
    if not all(_is_addressable(operand, region) for operand in contraction.inputs):
        return None
    roles = roles_of(contraction, shapes)
    if roles is None or _is_dot_products(contraction, roles, weights):
        return KernelTag("rows", vectors.lanes)
    return matmul_schedule(contraction, roles, shapes, vectors)


def _is_addressable(value: ir.Value, region: ir.Operation) -> bool:
    while is_inside(value, region) and (op := producer(value)) and is_view(op):
        value = op.operands[0]
    return not is_inside(value, region) or producer(value, "linalg.fill") is not None


def _is_dot_products(contraction: Structured, roles: Roles, weights: Weights) -> bool:
    """A matrix times a vector uses each element once, so packing it at run time cannot pay.

    Integers are packed only at compile time.
    """
    encoded = producer(contraction.inputs[roles.rhs], SET_ENCODING)
    is_packed = encoded and constant_loader(encoded.operands[0], weights)
    return not is_packed and not (
        roles.rows and isinstance(element_type(contraction.init), ir.F32Type)
    )
