"""A GPU draws the numbers that the CPU does."""

import numpy as np
import pytest
from onnx_text import parse
from support import assert_close, needs_device

import kpad

MODEL = parse("""float[N,9] x => normal, classes, rows {
    normal = RandomNormalLike(x) classes = Multinomial <sample_size = 4> (x)
    rows = Scan(x) <num_scan_inputs = 1, body = each (float[9] row) => (float[9] y) {
        y = RandomUniformLike(row) }> }""")


@pytest.mark.parametrize(
    "target", [pytest.param(name, marks=needs_device(name)) for name in ("cuda", "rocm", "vulkan")]
)
def test_a_seed_means_the_same_on_a_gpu(target):
    on_gpu, on_cpu = (kpad.compile(MODEL, name, seed=3) for name in (target, "cpu"))
    feeds = {"x": np.linspace(-1, 1, 90, dtype="f").reshape(10, 9)}
    for _ in range(2):
        assert_close(on_gpu.run(None, feeds), on_cpu.run(None, feeds))
