"""The cost model: how much padding an encoding gets, and whether a copy is worth making for it."""

from dataclasses import dataclass

from iree.compiler import ir

from kpad.encodings import encoding_of
from kpad.ir.ops import RESHAPES, element_bytes, element_type, producer
from kpad.passes.base import Padding
from kpad.passes.encoded_values import Extent, Reader
from kpad.targets import Target

_FORCED_K_TILE = 16


@dataclass(frozen=True)
class Choice:
    zeros: int = 0
    gap: int = 0
    reason: str = ""


def choose_padding(extent: Extent, target: Target, padding: Padding) -> Choice:
    readers, k_dims = extent.contractions, extent.encoding.reduction_dims
    tensor = extent.values[0].type
    if padding == "never":
        return Choice(reason="padding is off")
    if not readers or not k_dims or 0 in tensor.shape:
        return Choice(reason="nothing is summed")
    if tensor.is_dynamic_dim(k_dims[-1]):
        return Choice(reason="k is dynamic")
    zeros = _zeros(tensor.shape[k_dims[-1]], readers, target, padding)
    if target.driver == "vulkan":  # IREE's SPIR-V back end compiles only a plain strided store
        zeros = 0
        if any(producer(set_op.source, *RESHAPES) for set_op in extent.sets):
            return Choice(reason="Vulkan kernels cannot reshape and pad at once")
    gap = _gap(tensor, k_dims[-1], zeros, target, padding)
    return Choice(zeros, gap, "" if zeros or gap else "padding would not pay")


def copies_pay(
    extent: Extent, copies: list[ir.Operation], target: Target, padding: Padding
) -> bool:
    return padding == "always"


def _zeros(depth: int, readers: list[Reader], target: Target, padding: Padding) -> int:
    """Up to the hardware's k tile, if some reader's other operand can have zeros too."""
    for contraction, _ in readers:
        if all(encoding_of(v.type) for v in contraction.inputs):
            narrowest = min(element_bytes(element_type(v)) for v in contraction.inputs)
            least = _FORCED_K_TILE if padding == "always" else 1
            return -depth % max(target.k_tile_bytes // narrowest, least)
    return 0


def _gap(tensor: ir.Type, k: int, zeros: int, target: Target, padding: Padding) -> int:
    """One cache line, if the rows that a tile reads together would share cache sets."""
    before, after = tensor.shape[:k], tensor.shape[k + 1 :]
    if any(n != 1 for n in after) or all(n == 1 for n in before):
        return 0
    size = element_bytes(tensor.element_type)
    conflicts = (tensor.shape[k] + zeros) * size % target.conflict_stride == 0
    if target.vectors and not isinstance(tensor.element_type, ir.F32Type):
        conflicts = False  # measured only for kpad's own CPU kernels
    return target.cache_line // size if conflicts or padding == "always" else 0
