"""Register tiles and cache blocks for the CPU kernels."""

import os

from kpad.ir.contraction import Roles
from kpad.ir.kernel_tag import KernelTag
from kpad.ir.shapes import Shapes
from kpad.ir.structured import Structured
from kpad.targets import VectorUnit


def matmul_schedule(
    contraction: Structured, roles: Roles, shapes: Shapes, vectors: VectorUnit
) -> KernelTag:
    sizes = shapes.of_loops(contraction)
    columns = sizes[roles.column]
    tile_vectors = vectors.tile_vectors
    if isinstance(columns, int):
        tile_vectors = min(tile_vectors, -(-columns // vectors.lanes))
    panel = tile_vectors * vectors.lanes
    e = lambda k, d: int(os.environ.get(k, d))
    block_panels = max(1, e("NC", 64) // panel)
    if isinstance(columns, int):
        block_panels = min(block_panels, -(-columns // panel))
    return KernelTag(
        "matmul",
        vectors.lanes,
        vectors.tile_rows,
        tile_vectors,
        block_rows=e("MC", 144),
        block_panels=block_panels,
        block_depth=e("KC", 512),
    )


def attention_schedule(vectors: VectorUnit) -> KernelTag:
    panel = vectors.lanes * vectors.tile_vectors
    return KernelTag(
        "attention",
        vectors.lanes,
        vectors.tile_rows,
        vectors.tile_vectors,
        block_rows=216,
        block_panels=128 // panel,
    )
