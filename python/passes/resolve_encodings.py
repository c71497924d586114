from dataclasses import dataclass

from iree.compiler import ir

from kpad.encodings import Layout, SetEncodingOp, encoding_of
from kpad.ir.constants import constant_loader
from kpad.ir.contraction import as_contraction, roles_of
from kpad.ir.kernel_tag import tag_of
from kpad.ir.ops import element_bytes, element_type
from kpad.ir.regions import enclosing_region
from kpad.ir.shapes import Shapes
from kpad.ir.structured import Structured, loop_symbol
from kpad.passes.base import Compilation, Padding, Pass
from kpad.passes.encoded_values import drop, readers_of, reencode
from kpad.targets import Target, find_target

_FORCED_K_TILE = 16

Reader = tuple[Structured, int]


@dataclass(frozen=True)
class ResolveEncodings(Pass):
    """Gives each encoding the layout that its kernel and the target want, or removes it."""

    name = "kpad-resolve-encodings"

    target: str = "cpu"
    padding: Padding = "auto"

    def run(self, module: ir.Operation, compilation: Compilation) -> None:
        target = find_target(self.target)
        # All are chosen first: whether one operand gets zeros depends on the other being encoded.
        resolved = []
        for set_op in SetEncodingOp.all_in(module):
            if not set_op.encoding.is_resolved:
                is_constant = constant_loader(set_op.source, compilation.weights) is not None
                layout = self._choose(set_op, is_constant, target)
                resolved.append((set_op, set_op.encoding.with_layout(layout)))
        for set_op, encoding in resolved:
            if encoding.layout.is_plain:
                drop(set_op)
            else:
                reencode(set_op.result, encoding)

    def _choose(self, set_op: SetEncodingOp, is_constant: bool, target: Target) -> Layout:
        k_dims, tensor = set_op.encoding.reduction_dims, set_op.source.type
        readers = [
            (contraction, number)
            for op, number in readers_of(set_op.result)
            if (contraction := as_contraction(op)) and number < 2
        ]
        if not readers or not k_dims or tensor.is_dynamic_dim(k_dims[-1]) or 0 in tensor.shape:
            return Layout(k_dims)
        zeros = self._zeros(tensor.shape[k_dims[-1]], readers, target)
        if is_constant and (panel := _panel(*readers[0])):
            return Layout(k_dims, zeros, panel=panel[0], panel_dim=panel[1])
        return Layout(k_dims, zeros, self._gap(tensor, k_dims[-1], zeros, readers, target))

    def _zeros(self, depth: int, readers: list[Reader], target: Target) -> int:
        """Up to the hardware's k tile, if some reader's other operand can have zeros too."""
        for contraction, _ in readers:
            if self.padding != "never" and all(encoding_of(v.type) for v in contraction.inputs):
                narrowest = min(element_bytes(element_type(v)) for v in contraction.inputs)
                least = _FORCED_K_TILE if self.padding == "always" else 1
                return -depth % max(target.k_tile_bytes // narrowest, least)
        return 0

    def _gap(
        self, tensor: ir.Type, k: int, zeros: int, readers: list[Reader], target: Target
    ) -> int:
        """One cache line, if the rows that a tile reads together would share cache sets."""
        before, after = tensor.shape[:k], tensor.shape[k + 1 :]
        if self.padding == "never" or any(n != 1 for n in after) or all(n == 1 for n in before):
            return 0
        size = element_bytes(tensor.element_type)
        conflicts = (tensor.shape[k] + zeros) * size % target.conflict_stride == 0
        if target.vectors and not any(tag_of(enclosing_region(c.op)) for c, _ in readers):
            conflicts = False  # measured only for kpad's own CPU kernels
        return target.cache_line // size if conflicts or self.padding == "always" else 0


def _panel(contraction: Structured, number: int) -> tuple[int, int] | None:
    """(width, dim) if the operand is the one that a matmul kernel loads vectors from."""
    tag, roles = tag_of(enclosing_region(contraction.op)), roles_of(contraction, Shapes())
    if tag is None or tag.name != "matmul" or roles is None or roles.rhs != number:
        return None
    return tag.panel, contraction.maps[number].index(loop_symbol(roles.column))
