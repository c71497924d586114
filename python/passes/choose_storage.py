from dataclasses import dataclass, replace
from typing import get_args

from iree.compiler import ir

from kpad.encodings import Layout, ResolvedMatmulK, SetEncodingOp, encoded_type, exact_codes
from kpad.encodings.layout import GROUP_BITS
from kpad.encodings.quantization import GROUP, WORD
from kpad.errors import Error
from kpad.ir.constants import constant_loader
from kpad.ir.contraction import contractions_in, roles_of
from kpad.ir.kernel_tag import KernelTag, set_tag, tag_of
from kpad.ir.ops import (
    REGION,
    RESHAPES,
    SET_ENCODING,
    element_type,
    erase_dead_ops,
    find_ops,
    producer,
    users,
)
from kpad.ir.shapes import Shapes
from kpad.ir.structured import Structured, loop_symbol
from kpad.passes.base import Compilation, Pass
from kpad.passes.notes import set_note
from kpad.passes.schedules import rescheduled_for
from kpad.passes.stored_activations import Reader, can_store_activations, store_activations
from kpad.passes.stored_tables import Tables, exact_storage
from kpad.program import Precision
from kpad.weights import Array


@dataclass(frozen=True)
class ChooseStorage(Pass):
    """Resolves the encodings whose elements are stored in another form than they are used in.

    At f32, weights are stored narrow only where that changes no value.
    """

    name = "kpad-choose-storage"

    precision: Precision = "f32"

    def run(self, module: ir.Operation, compilation: Compilation) -> None:
        if self.precision not in get_args(Precision):
            raise Error(f"unknown precision '{self.precision}'")
        tables = Tables(module, compilation.weights)
        wanted: dict[Reader, Layout] = {}
        tagged = ((region, tag_of(region)) for region in find_ops(module, REGION))
        matmuls = [(region, tag) for region, tag in tagged if tag and tag.name == "matmul"]
        for region, tag in matmuls:
            [contraction] = contractions_in(region)
            roles = roles_of(contraction, Shapes())
            assert roles is not None
            weight = contraction.inputs[roles.rhs]
            set_op = producer(weight, SET_ENCODING)
            load = set_op and constant_loader(set_op.operands[0], compilation.weights)
            if set_op is None or load is None or len(users(weight)) > 1:
                continue
            if (encoding := SetEncodingOp(set_op).encoding).is_resolved:
                continue
            array = load()
            column = contraction.maps[roles.rhs].index(loop_symbol(roles.column))
            layout = Layout(encoding.reduction_dims, panel=tag.panel, panel_dim=column)
            twins = tables.equal_to(array)
            # Nothing averages out the errors of a network's last product.
            is_head = bool(twins) or (_is_returned(region.result) and len(matmuls) > 1)
            layout = self._choose(layout, array, contraction, roles.lhs, tag, is_head)
            if twins and layout.has_zero_points:  # a table of such codes cannot be looked up in
                twins = []
            if layout.k_unit > 1:
                layout = replace(layout, zeros=-array.shape[layout.k_dims[-1]] % layout.k_unit)
                set_tag(region, rescheduled_for(tag, layout))
                is_exact = layout.has_zero_points and self.precision not in GROUP_BITS
                if layout.storage and not is_exact:
                    storage = "int8" if layout.bits else layout.storage
                    wanted[contraction.op.result, roles.lhs] = Layout(
                        (), layout.zeros, storage=storage
                    )
            if layout.storage or layout.k_tile or twins:
                weight.set_type(encoded_type(weight.type, ResolvedMatmulK(layout)))
                set_note(contraction.op, roles.rhs, "the kernel loads its vectors from panels")
                tables.share(twins, set_op.operands[0], weight.type)
        store_activations(module, wanted)
        tables.narrow_the_rest(lossy=self.precision != "f32")
        erase_dead_ops(module)

    def _choose(
        self, layout: Layout, array: Array, op: Structured, lhs: int, tag: KernelTag, is_head: bool
    ) -> Layout:
        if isinstance(element_type(op.init), ir.IntegerType):
            return replace(layout, k_tile=WORD)
        if array.dtype != "float32":
            return layout
        deep = array.shape[layout.k_dims[-1]] >= GROUP and can_store_activations(op, lhs)
        narrow = exact_storage(array) if self.precision == "f32" else ""
        if (
            deep
            and len(layout.k_dims) == 1
            and not narrow
            and exact_codes.are_codes(array, layout.k_dims[-1])
        ):
            return replace(layout, storage=exact_codes.STORAGE)
        if self.precision in GROUP_BITS and deep:
            return replace(layout, storage="int8" if is_head else self.precision)
        if self.precision == "bf16":
            return replace(
                layout, storage="bf16", k_tile=2 * (deep and tag.has("bf16") and not is_head)
            )
        return replace(layout, storage="f16" if self.precision == "f16" else narrow)


def _is_returned(value: ir.Value) -> bool:
    return any(
        op.name.endswith(".return") or (op.name in RESHAPES and _is_returned(op.result))
        for op in users(value)
    )
