"""The direct lowerings, one family to a file. Importing this fills `rules.RULES`."""

from kpad.lowering.ops import (  # noqa: F401
    convolution,
    elementwise,
    indexing,
    matmul,
    movement,
    normalization,
    pooling,
    quantization,
    reductions,
    resize,
    state,
)
