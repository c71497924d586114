"""The register tiles and cache blocks that kernels have unless they are tuned."""

from dataclasses import replace

from kpad.analysis.contraction import Roles, has_window
from kpad.analysis.shapes import Shapes
from kpad.analysis.structured import Structured, plain_loop
from kpad.encodings.attention.op import Attention
from kpad.encodings.formats import Format, Grouped
from kpad.encodings.kernel_tag import KernelTag
from kpad.kernels.cpu.attention_operands import room_for
from kpad.kernels.cpu.micro import best_micro_kernel, micro_kernel_named
from kpad.targets import Target
from kpad.targets.description import vector_registers

# By the vectors across a tile, where that is below 4. A narrow tile loads more for each product.
_COST_OF_A_VECTOR = {3: 1.01, 2: 1.08, 1: 1.6}
_VECTORS_OF_QUERIES = 3  # across a tile of attention
_USUAL_HEAD = 256  # the largest for which a target's block of keys is meant


def matmul_schedule(
    contraction: Structured, roles: Roles, shapes: Shapes, target: Target
) -> KernelTag:
    """The schedule for f32 operands. `fitted_to` adapts it to other formats."""
    vectors, blocks = target.vectors, target.cache_blocks
    assert vectors is not None
    size = shapes.of_loops(contraction)[roles.column]
    columns = size if isinstance(size, int) else blocks.columns

    def cost(count: int) -> float:
        """A last panel costs as much as a full one."""
        return -(-columns // (count * vectors.lanes)) * count * _COST_OF_A_VECTOR.get(count, 1)

    tile_vectors = min(range(vectors.tile_vectors, 0, -1), key=cost)
    rows, width, depth = blocks.rows, blocks.columns, blocks.depth
    if _left_is_transposed(contraction, roles, shapes, blocks.transposed_depth):
        rows, width = blocks.transposed_rows, blocks.transposed_columns
        depth = blocks.transposed_depth
    return KernelTag(
        "matmul",
        vectors.lanes,
        vectors.tile_rows,
        tile_vectors,
        block_rows=rows,
        block_panels=-(-min(columns, width) // (tile_vectors * vectors.lanes)),
        block_depth=depth,
        instructions=vectors.instructions,
    ).for_target(target)


def _left_is_transposed(
    contraction: Structured, roles: Roles, shapes: Shapes, least_depth: int
) -> bool:
    """Whether a long k runs down the left operand's columns, as in a weight's gradient."""
    if has_window(contraction) or plain_loop(contraction.maps[roles.lhs][-1]) not in roles.rows:
        return False
    depth = shapes.of_loops(contraction)[contraction.reductions[-1]]
    return not isinstance(depth, int) or depth > least_depth


def fitted_to(tag: KernelTag, weights: Format) -> KernelTag:
    """Turns a schedule for f32, tuned or not, into one for the tag's micro-kernel and weights.

    A block of narrow weights is deeper, so that it fills about as much of the cache.
    """
    micro, rows, depth = micro_kernel_named(tag.micro_kernel), tag.tile_rows, tag.block_depth
    if "f32" not in micro.operands:
        is_packed = isinstance(weights, Grouped) and weights.bits < 8
        rows = micro.tile_rows(rows, unpacks=is_packed and not micro.copies(weights))
        depth *= 2 if "bf16" in micro.operands else 4
    elif isinstance(weights, Grouped):
        # Widening codes crowds the registers too, so it gets the tile of the integer products.
        rows = (best_micro_kernel("int8", tag) or micro).tile_rows(rows, unpacks=False)
        # For many rows, codes are widened into a copy, which is as large as a block of f32.
        depth *= 1 if weights.expects_many_rows else 4
    return replace(tag, tile_rows=rows, block_depth=depth)


def attention_schedule(attention: Attention, target: Target) -> KernelTag:
    """Large heads get fewer keys to a block, so that the block stays in the cache."""
    vectors, blocks = target.vectors, target.cache_blocks
    assert vectors is not None
    head = max(room_for(attention.head_size), room_for(attention.features))
    keys = blocks.keys * _USUAL_HEAD // max(head, _USUAL_HEAD)
    # The rows are keys or features, whose counts a power of two divides. The sums take three
    # quarters of the registers.
    rows = vector_registers(target.architecture, vectors.lanes) // 4
    return KernelTag(
        "attention",
        vectors.lanes,
        rows,
        _VECTORS_OF_QUERIES,
        block_rows=blocks.queries,
        block_panels=-(-keys // (vectors.lanes * _VECTORS_OF_QUERIES)),
    ).for_target(target)
