"""The kernel for everything but contractions: it walks the result and asks for each vector."""

from iree.compiler import ir

from kpad.ir.indexing import PIECEWISE, replaced
from kpad.ir.kernel_tag import KernelTag
from kpad.ir.ops import find_ops
from kpad.ir.regions import region_ops
from kpad.ir.structured import Position
from kpad.kernels.builder import SCALAR, Lanes
from kpad.kernels.evaluator import Evaluator
from kpad.kernels.sharing import my_range, my_shares, unflatten
from kpad.passes.access import is_reduction
from kpad.symbolic import Dim, ceildiv, delinearize, product, stride_along

_MAX_SCALAR_ROW = 3  # shorter rows than a gather is worth


def generate_rows(evaluator: Evaluator, tag: KernelTag) -> None:
    b, shape = evaluator.b, list(evaluator.output.shape)
    split = _first_vectorized_axis(evaluator, shape)
    outer, inner = shape[:split], shape[split:]
    length = product(inner)
    with my_shares(b, product(outer)) as share:
        row = unflatten(b, share.item, outer)

        def write(start: Dim, lanes: Lanes) -> None:
            evaluator.write((*row, *delinearize(start + lanes.index, inner)), lanes)

        if isinstance(length, int) and length <= _MAX_SCALAR_ROW:
            first, stop = share.of(1)
            with b.when(b.less(first, stop)):
                for index in range(length):
                    write(index, SCALAR)
        else:
            b.each_vector(length, tag.lanes, write, share.of(ceildiv(length, tag.lanes)))


def write_zeros(evaluator: Evaluator) -> None:
    """Fills the result's zero padding. The producer never runs there: f(0) need not be 0."""
    b, output = evaluator.b, evaluator.output
    if not output.layout.zeros:
        return
    axis = output.layout.k_dims[-1]
    others = list(replaced(output.shape, axis, 1))
    with b.loop(*my_range(b, product(others))) as index:
        row = unflatten(b, index, others)

        def write(start: Dim, lanes: Lanes) -> None:
            position = replaced(row, axis, output.shape[axis] + start + lanes.index)
            output.buffer.store(
                b.constant(0, output.buffer.element), output.address(position), lanes
            )

        b.each_vector(output.layout.zeros, evaluator.width, write)


def _first_vectorized_axis(evaluator: Evaluator, shape: list[Dim]) -> int:
    """Trailing axes are walked as one where every tensor is contiguous across them."""
    last = max((axis for axis, size in enumerate(shape) if size != 1), default=0)
    if any(is_reduction(op) or _has_indices(op) for op in region_ops(evaluator.region)):
        return last
    b, lanes = evaluator.b, evaluator.b.lanes(evaluator.width)
    for axis in range(last):
        inner = delinearize(b.probe() * lanes.width + lanes.index, shape[axis:])
        position: Position = (*map(b.probe, shape[:axis]), *inner)
        contiguous = stride_along(evaluator.output.address(position), lanes.name) == 1
        if contiguous and not evaluator.gathers(evaluator.result, position, lanes):
            return axis
    return last


def _has_indices(op: ir.Operation) -> bool:
    return op.name in PIECEWISE or bool(find_ops(op, "linalg.index"))
