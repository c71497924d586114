"""The direct lowerings, one family to a file. Importing this fills `rules.RULES`."""

from kpad.lowering.ops import (  # noqa: F401
    control_flow,
    convolution,
    determinant,
    elementwise,
    grouped_weights,
    indexing,
    matmul,
    movement,
    normalization,
    pooling,
    quantization,
    recurrent,
    reductions,
    remainder,
    resize,
    sampling,
    scatters,
    signals,
    sorting,
    state,
)
