"""ONNX's Backend API, and a seeded sample of ONNX's node tests."""

import random
import runpy
from pathlib import Path

import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal
from onnx_text import parse

import kpad.backend

SAMPLE_SIZE = 60


def test_a_sample_of_the_node_tests():
    tool = runpy.run_path(str(Path(__file__).parents[2] / "tools" / "node_tests.py"))
    plain = [case for _, case in sorted(tool["cases"]().items()) if tool["is_plain"](case)]
    sample = random.Random(0).sample(plain, SAMPLE_SIZE)
    accepted = [case for case in sample if kpad.backend.is_compatible(case.model)]
    assert len(accepted) >= 0.95 * SAMPLE_SIZE
    # These expect NumPy's own random numbers. test_random_ops.py checks the distributions.
    random_ones = ("test_bernoulli", "test_training_dropout")
    for batch in tool["batches"]([c for c in accepted if not c.name.startswith(random_ones)]):
        for case, (outcome, details) in zip(batch, tool["check"]("kpad", batch), strict=True):
            assert outcome == "passed", (case.name, details)


def test_an_input_that_must_be_a_constant_is_compiled_in():
    model = parse("float[2,3] x, int64[1] a { n = Neg(a) y = ReduceSum <keepdims = 0> (x, n) }")
    prepared, x = kpad.backend.prepare(model), np.arange(6, dtype="f").reshape(2, 3)
    for axis in (1, 0, 1):
        assert_array_equal(prepared.run([x, np.array([axis])]).y, x.sum(-axis))
    with pytest.raises(kpad.Error, match="'a' is missing"):
        prepared.run({"x": x})


def test_a_condition_that_decides_a_rank():
    model = parse("""bool c, float[1,2] x { y = If(c) <
        then_branch = a () => (p) { p = Squeeze(x) },
        else_branch = b () => (q) { q = Neg(x) }> }""")
    prepared, x = kpad.backend.prepare(model), np.float32([[1, 2]])
    assert prepared.run([np.True_, x]).y.tolist() == [1, 2]
    assert prepared.run([np.False_, x]).y.tolist() == [[-1, -2]]


def test_what_is_compatible():
    assert kpad.backend.is_compatible(parse("float[2] x, int64[1] a { y = ReduceSum(x, a) }"))
    assert not kpad.backend.is_compatible(parse("float[2] x { y = Levitate(x) }"))
    assert not kpad.backend.is_compatible(parse("float[2] x { y = Neg(x) }"), "CUDA")


def test_run_node_and_devices():
    node = onnx.helper.make_node("Sub", ["a", "b"], ["y"])
    assert kpad.backend.run_node(node, [np.int32([5, 7]), np.int32(2)])[0].tolist() == [3, 5]
    assert kpad.backend.supports_device("CPU")
    with pytest.raises(kpad.Error, match="'CUDA'"):
        kpad.backend.run_node(node, [np.int32(1), np.int32(2)], "CUDA")
