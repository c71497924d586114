"""Chooses how the operands of a product with constant weights are stored."""

from dataclasses import dataclass

from iree.compiler import ir

from kpad.analysis.contraction import Roles, k_dims_of
from kpad.analysis.structured import Structured
from kpad.encodings import Layout
from kpad.encodings.declarations import declaration_of, is_exact, is_head
from kpad.encodings.formats import (
    BF16,
    F16,
    GROUP,
    INT4,
    INT8,
    PLAIN,
    QUANTIZED_ROWS,
    TILED_BYTES,
    Format,
    Grouped,
    Rotated,
    RotatedRows,
)
from kpad.encodings.formats.rotated import rotated_for
from kpad.encodings.kernel_tag import KernelTag
from kpad.encodings.registry import has_users_encoding
from kpad.ir.ops import element_type, users
from kpad.ir.remarks import remark
from kpad.kernels.cpu.micro import MicroKernel, best_micro_kernel, operands_of
from kpad.options import Precision
from kpad.passes.plan.stored_activations import can_store_activations

_ROUNDED: dict[Precision, Format] = {"bf16": BF16, "f16": F16, "int8": INT8, "int4": INT4}
_SHALLOW = f"k is shorter than {GROUP}, or is not the static last dim of f32 activations"


@dataclass(frozen=True)
class Formats:
    weights: Format
    activations: Format
    micro: type[MicroKernel]  # which takes them


def choose_formats(
    product: Structured, roles: Roles, constant: ir.Value, precision: Precision, machine: KernelTag
) -> Formats:
    """It goes by what the IR declares. At f32 it changes no value."""
    precision = "f32" if is_exact(product.op) else precision
    k_dims = tuple(k_dims_of(product, roles.rhs))
    depth = constant.type.shape[k_dims[-1]]
    sums_integers = isinstance(element_type(product.init), ir.IntegerType)
    weights, activations = TILED_BYTES if sums_integers else PLAIN, PLAIN
    if isinstance(element_type(constant), ir.F32Type):
        is_deep = depth >= GROUP and can_store_activations(product, roles.lhs)
        declared = _declared(constant, k_dims)
        weights = _for_weights(product, declared, precision, is_deep)
        if precision in ("int8", "int4") and is_deep and _may_rotate(product, constant):
            if isinstance(weights, Grouped) and weights != declared:
                weights = rotated_for(weights, depth) or weights
        elif isinstance(weights, Rotated):  # only a declaration gives one here
            weights = PLAIN
        activations = _for_activations(product, weights, precision, is_deep, machine)
    operands = operands_of(activations, weights, sums_integers)
    micro = best_micro_kernel(operands, machine, depth if sums_integers else None)
    if micro and not weights.tiled(micro.k_step).fits(in_panels=True):  # it has no longer words
        micro = best_micro_kernel(
            operands, machine, None, Layout((0,), panel=1).with_format(weights)
        )
    assert micro is not None
    return Formats(weights.tiled(micro.k_step), activations, micro)


def _declared(constant: ir.Value, k_dims: tuple[int, ...]) -> Format:
    declared = declaration_of(constant)
    return declared.format if declared.holds_along(k_dims) else PLAIN


def _may_rotate(product: Structured, constant: ir.Value) -> bool:
    """A head is rounded less, and single elements are read from a table."""
    is_table = any(op.name == "tensor.extract" for op in users(constant))
    is_tied = is_table or declaration_of(constant).identity != ""
    return not (is_tied or is_head(product.op) or has_users_encoding(product))


def _for_weights(
    product: Structured, declared: Format, precision: Precision, is_deep: bool
) -> Format:
    if precision == "f32":
        return declared
    rounded = _ROUNDED[precision]
    if not isinstance(rounded, Grouped):
        return declared if isinstance(declared, Grouped) else rounded
    rounded = INT8 if is_head(product.op) else rounded
    if isinstance(declared, Grouped) and declared.bits <= rounded.bits:
        return declared
    if not is_deep:
        remark(product.op, "storage", f"weights are not rounded to {rounded.name}: {_SHALLOW}")
    return rounded if is_deep else declared


def _for_activations(
    product: Structured, weights: Format, precision: Precision, is_deep: bool, machine: KernelTag
) -> Format:
    if has_users_encoding(product):
        if precision not in ("f32", "f16"):
            remark(product.op, "storage", "activations are left to a user's encoding")
        return PLAIN
    if isinstance(weights, Rotated):
        micro = best_micro_kernel("int8", machine)
        is_widened = weights.bits == 8 and micro is not None and micro.widens
        return RotatedRows(bits=16 if is_widened else 8, steps=weights.group)
    if weights == BF16:
        in_pairs = precision == "bf16" and is_deep and best_micro_kernel("bf16", machine)
        return BF16 if in_pairs and not is_head(product.op) else PLAIN
    if not isinstance(weights, Grouped) or not isinstance(_ROUNDED.get(precision), Grouped):
        return PLAIN
    if not is_deep:
        remark(product.op, "storage", f"activations are not rounded to int8: {_SHALLOW}")
        return PLAIN
    # Rounding a head's input is a quarter of int8's error, and none to speak of at int4.
    return PLAIN if precision == "int8" and is_head(product.op) else QUANTIZED_ROWS
