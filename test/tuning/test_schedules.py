"""No field of a matmul's schedule changes its answers."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx_text import inputs_for, parse
from support import assert_close, run_onnxruntime

from kpad.ir.kernel_tag import set_tag, tag_of
from kpad.ir.ops import REGION, find_ops
from kpad.pipelines import Pipeline, read

SMALL_BLOCKS = {"tile_vectors": 1, "block_panels": 2, "block_depth": 32}


@pytest.mark.parametrize(
    "schedule",
    [
        {"tile_rows": 9, "block_rows": 72, "bands": 3, "unroll": 1, "prefetch_blocks": 2},
        {"tile_rows": 2, "block_rows": 8, "outer": "columns", "bands": 2, "unroll": 3}
        | {"prefetch_blocks": 0, "prefetch_steps": 8},
    ],
)
def test_answers_do_not_depend_on_the_schedule(schedule, tmp_path):
    """With narrow weights and dynamic rows, an operand that is packed at run time, and integers."""
    narrow = np.random.default_rng(0).normal(size=(70, 150)).astype(ml_dtypes.bfloat16)
    model = parse(
        """float[M,70] x, float[2,21,37] a, float[2,37,P] b, int8[19,150] i, int8[150,100] V {
        y = MatMul(x, W) z = MatMul(a, b) n = MatMulInteger(i, V) }""",
        W=narrow.astype("f"),
    )
    onnx.save(model, path := tmp_path / "model.onnx")

    def reschedule(module):
        for region in find_ops(module, REGION):
            if (tag := tag_of(region)).name == "matmul":
                set_tag(region, replace(tag, **SMALL_BLOCKS, **schedule))

    pipeline = Pipeline("cpu").insert_after("kpad-select-kernels", reschedule)
    compiled = read(path).compile(pipeline, threads=3)
    for rows, columns in [(1, 1), (37, 70), (64, 129), (200, 230)]:
        feeds = inputs_for(model, M=rows, P=columns)
        assert_close(compiled.run(None, feeds), run_onnxruntime(model, feeds), 1e-5)
