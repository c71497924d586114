"""Attention over a cache in any ONNX model: the kernel's two forms, and the keys it skips."""

import numpy as np
import onnx.parser
import pytest
from support import assert_close, run_onnxruntime, seeded_feeds

import kpad
from kpad.targets import host_architecture

_MASKS = {
    "shown": "Where(mask, scores@, lowest)",
    "hidden": "Where(hides, lowest, scores@)",
    "added": "Add(bias, scores@)",
    # A row with no key in sight averages every value, so nothing may be skipped.
    "finite": "Where(mask, scores@, low)",
}
_ATTENTION = """
    scores@ = MatMul(q, keys)
    logits@ = MASK
    weights@ = Softmax(logits@)
    @ = MatMul(weights@, v)
"""


def model_with(name):
    """Ten heads share a key of 20 features, which is neither one pass nor whole vectors."""
    return onnx.parser.parse_model(f"""
    <ir_version: 10, opset_import: ["" : 20]>
    masked (float[2, 10, new, 20] q, float[2, 1, total, 20] k, float[2, 1, total, 72] v,
            bool[new, total] mask) => (float[] {name})
    <float lowest = {{-inf}}, float low = {{-1e30}}, float zero = {{0}}, bool yes = {{1}}> {{
        keys = Transpose <perm = [0, 1, 3, 2]> (k)
        hides = Xor(mask, yes)
        bias = Where(mask, zero, lowest)
        {_ATTENTION.replace("MASK", _MASKS[name]).replace("@", name)}
    }}""")


def masks(new, total):
    distance = np.subtract.outer(np.arange(total - new, total), np.arange(total))
    yield distance >= 0
    yield (distance >= 0) & (distance < 40)
    scattered = np.random.default_rng(0).random((new, total)) < 0.003
    yield scattered | (np.arange(total) == total // 2)
    yield (distance >= 0) & (np.arange(new)[:, None] > 0)  # the first query sees nothing


@pytest.mark.parametrize("name", _MASKS)
def test_few_and_many_queries_under_any_mask(name):
    model = model_with(name)
    # One case takes the narrower vectors.
    target = "x86_64+avx2" if (name, host_architecture()) == ("hidden", "x86_64") else "cpu"
    compiled = kpad.compile(model, target, threads=3)
    assert sum(d.kernel.startswith("attention") for d in compiled._artifact.dispatches) == 1
    for new, total in [(1, 1), (1, 17), (1, 1100), (4, 530), (5, 530), (31, 31), (230, 600)]:
        feeds = seeded_feeds(model, {"new": new, "total": total})
        for mask in masks(new, total):
            feeds["mask"] = mask
            [ours], [theirs] = compiled.run(None, feeds), run_onnxruntime(model, feeds)
            # ONNX leaves open what a row of -inf alone gives.
            rows = mask.any(1) | (name == "finite")
            assert_close([ours[:, :, rows]], [theirs[:, :, rows]])
