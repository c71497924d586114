"""Refuses layouts that no kernel can read or write, which come by hand or from users' encodings."""

from iree.compiler import ir

from kpad.analysis.contraction import as_contraction, k_dims_of, roles_of
from kpad.analysis.regions import enclosing_region
from kpad.analysis.shapes import Shapes
from kpad.analysis.structured import Structured, loop_symbol
from kpad.base.weights import Weights
from kpad.encodings import Layout
from kpad.encodings.formats import (
    PLAIN,
    QUANTIZED_ROWS,
    Grouped,
    Paired,
    PairedRows,
    QuantizedRows,
    Records,
    Rotated,
    RotatedRows,
)
from kpad.encodings.kernel_tag import KernelTag, tag_of
from kpad.encodings.registry import known_layout
from kpad.ir.constants import constant_loader
from kpad.ir.locations import error_at
from kpad.ir.ops import SET_ENCODING, element_type, find_ops
from kpad.kernels.core.problem import WIDEST_TILE, is_read_in_place
from kpad.passes.encoding.encoded_values import is_encoded_view

_ADVICE = "write #kpad.matmul_k, and set a precision to have kpad choose the storage"


def check_writers(module: ir.Operation, weights: Weights) -> None:
    """Checks that each packed or narrow tensor can be written.

    It must be a constant, or be written by a CPU kernel, which cannot write records in panels.
    """
    for op in find_ops(module, SET_ENCODING):
        layout = known_layout(op.result.type)
        if not _needs_kernel(layout):
            continue
        if constant_loader(op.operands[0], weights):
            if layout.k_unit > 1 and not (layout.panel or isinstance(layout.format, Records)):
                raise error_at(op, f"a constant with {_named(layout)} needs a panel; {_ADVICE}")
        elif (layout.panel and layout.k_unit > 1) or tag_of(enclosing_region(op)) is None:
            problem = "can be asked only of a constant, unless a registered encoding chooses it"
            raise error_at(op, f"{_named(layout)} {problem}; {_ADVICE}")


def check_readers(module: ir.Operation) -> None:
    """Checks that each op can read its operands' layouts. The kernels must be chosen already."""
    for op in find_ops(module):
        tag = tag_of(enclosing_region(op)) if op.name.startswith("linalg.") else None
        if tag and tag.name == "matmul" and (contraction := as_contraction(op)):
            if problem := _problem_of_product(contraction, tag):
                raise error_at(op, f"kpad's matmul cannot read these layouts: {problem}; {_ADVICE}")
            continue
        known = (known_layout(value.type) for value in op.operands)
        layouts = [layout for layout in known if _needs_kernel(layout)]
        hands_on = op.name.startswith("flow.") or op.name == "tensor.dim" or is_encoded_view(op)
        if not layouts or hands_on:
            continue
        if tag_of(enclosing_region(op)) is None:
            problem = "only kpad's CPU kernels read it, and this op is in none"
        elif any(isinstance(layout.format, QuantizedRows | Rotated) for layout in layouts):
            problem = "only a matmul kernel reads it"
        else:
            continue
        raise error_at(op, f"an operand has {_named(layouts[0])}, but {problem}; {_ADVICE}")


def _problem_of_product(contraction: Structured, tag: KernelTag) -> str:
    roles = roles_of(contraction, Shapes())
    assert roles is not None
    left, right = (known_layout(contraction.inputs[n].type) for n in (roles.lhs, roles.rhs))
    column = contraction.maps[roles.rhs].index(loop_symbol(roles.column))
    is_rotated = isinstance(right.format, Rotated)
    is_coded = isinstance(left.format, QuantizedRows | PairedRows)
    takes_words = bool(right.k_tile) or is_rotated or is_coded
    if isinstance(left.format, Rotated):
        return f"{_named(left)} with panels is only for the right operand"
    sums_integers = isinstance(element_type(contraction.init), ir.IntegerType)
    if not left.keeps_rows and (takes_words or sums_integers):
        return "an instruction that takes several steps of k needs the left operand in rows"
    if not is_read_in_place(right, tag.lanes):
        if sums_integers or takes_words:
            return f"it needs panels of 1 to {WIDEST_TILE} vectors of {tag.lanes} columns"
        return ""
    if right.panel and (right.k_dims, right.panel_dim) != (
        tuple(k_dims_of(contraction, roles.rhs)),
        column,
    ):
        return "the panels' k_dims and panel_dim are not the op's k and column"
    if right.k_unit > 1 and not right.panel:
        return f"{_named(right)} needs panels on the right operand"
    if sums_integers and not right.k_tile:
        return "integers need panels with a k_tile on the right operand"
    allowed = [right.format.tiled(0) if right.storage and right.k_tile else PLAIN]
    if isinstance(right.format, Grouped):
        allowed = [PLAIN, QUANTIZED_ROWS]
    if isinstance(right.format, Rotated):
        widths = (16, 8) if right.format.bits == 8 else (8,)
        allowed = [RotatedRows(bits=bits, steps=right.k_unit) for bits in widths]
    if isinstance(right.format, Paired):
        allowed = [PairedRows(0, right.format.group, right.format.plain_steps)]
    is_widened = not takes_words and not isinstance(right.format, Paired)
    if left.format not in allowed and not is_widened:
        return f'the left operand must have storage = "{allowed[-1].name}"'
    depth = contraction.inputs[roles.lhs].type.shape[-1] + left.zeros
    is_ragged = depth % (right.k_tile or 1) and not isinstance(right.format, Grouped)
    if is_ragged and not sums_integers:
        return f"the left operand needs zeros up to a multiple of {right.k_tile}"
    return ""


def _needs_kernel(layout: Layout) -> bool:
    return bool(layout.storage) or not layout.keeps_rows


def _named(layout: Layout) -> str:
    if not (layout.storage or layout.panel):
        return f"the layout {getattr(layout, 'name', 'with spare elements')}"
    return f'storage = "{layout.storage}"' if layout.storage else f"panel = {layout.panel}"
