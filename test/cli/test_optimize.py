from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from numpy.testing import assert_allclose

from kpad.bench.llama_block import llama_block
from kpad.cli import optimize


@pytest.mark.parametrize("external", [False, True])
def test_the_fused_graph_runs_elsewhere(kpad_command, monkeypatch, external):
    if external:
        monkeypatch.setattr(optimize, "INLINE_LIMIT", 0)
    onnx.save(llama_block(64, 4, 2, 100), "in.onnx", save_as_external_data=True, location="in.bin")
    feeds = {"x": np.random.default_rng(0).standard_normal((1, 9, 64), np.float32)}
    [expected] = onnxruntime.InferenceSession("in.onnx").run(None, feeds)

    Path("out").mkdir()
    for _ in range(2):  # the second replaces the first
        assert "| rule" in kpad_command("optimize", "in.onnx", "-o", "out/fused.onnx")
    Path("in.bin").unlink()
    written = sorted(path.name for path in Path("out").iterdir())
    assert written == ["fused.onnx", "fused.onnx.data"][: 1 + external]
    [actual] = onnxruntime.InferenceSession("out/fused.onnx").run(None, feeds)
    assert_allclose(actual, expected, atol=1e-5)
