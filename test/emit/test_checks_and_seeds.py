"""What kpad's runtime does around a call is also done without it."""

import ctypes
import shlex
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal
from onnx_text import parse

import kpad
from kpad.emit import vmfb
from kpad.runtime.native import tool

TABLE = np.arange(20, dtype="f").reshape(5, 4)
LOOKUPS = """int64[N,2] ids, int32 one, uint8[N] small, float[N,4] x {
    a = Gather(t, ids) b = Gather(t, one) wide = Cast <to = 7> (small) c = Gather(t, wide)
    d = Add(c, x) }"""
RANDOM = """float[3,50] x => normal, fixed, classes, rows {
    normal = RandomNormalLike(x) fixed = RandomUniformLike <seed = 2.0> (x)
    classes = Multinomial <sample_size = 40> (x)
    rows = Scan(x) <num_scan_inputs = 1, body = each (float[50] row) => (float[50] y) {
        y = RandomUniformLike(row) }> }"""
X = np.zeros((3, 50), "f")


def emit_module(kpad_command, model, *options):
    """Gives a function that runs it by the printed command."""
    onnx.save(model, "m.onnx")
    printed = kpad_command("compile", "m.onnx", "--emit=vmfb", *options)
    program, *arguments = shlex.split(printed.partition("to run it: ")[2])
    outputs = [f"output{number}.npy" for number in range(len(model.graph.output))]

    def run(*inputs):
        for number, array in enumerate(inputs):
            np.save(f"input{number}.npy", array)
        command = [tool(program), *arguments, *(f"--output=@{name}" for name in outputs)]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode:
            raise RuntimeError(done.stderr)
        return list(map(np.load, outputs))

    return run


@pytest.mark.parametrize("weights_inside", [True, False])
def test_a_bad_input_fails_the_call_in_iree_s_tools(kpad_command, monkeypatch, weights_inside):
    if not weights_inside:
        monkeypatch.setattr(vmfb, "MOST_BYTES_INSIDE", 0)
    run = emit_module(kpad_command, parse(LOOKUPS, t=TABLE))

    def call(ids=((4, -5),), one=0, small=(4,), rows=1):
        small = np.array(small, np.uint8).view(np.int8)  # the module's integers have no sign
        return run(np.array(ids), np.int32(one), small, np.zeros((rows, 4), "f"))

    for actual, indices in zip(call(), ([[4, -5]], 0, [4]), strict=True):
        assert_array_equal(actual, TABLE[np.array(indices)])
    for name, bad in [
        ("ids", [[0, 5]]), ("ids", [[-6, 0]]), ("ids", [[2**32, 0]]), ("one", 5), ("small", [255])
    ]:  # fmt: skip
        with pytest.raises(RuntimeError, match=f"input '{name}': it indexes a table of 5 rows"):
            call(**{name: bad})
    with pytest.raises(RuntimeError, match="axis 0"):
        call(ids=np.zeros((3, 2), int), small=[0, 0, 0], rows=2)


@pytest.mark.parametrize("target", ["cuda", "vulkan"])
def test_the_checks_and_random_ops_compile_for_a_gpu(kpad_command, target):
    text = "int64[N] ids { g = Gather(t, ids) r = RandomNormalLike(g) y = Multinomial(r) }"
    emit_module(kpad_command, parse(text, t=TABLE), f"--target={target}")
    assert b"it indexes a table of 5 rows" in Path("m.vmfb").read_bytes()


def draws_in_python(seed, calls):
    model = kpad.compile("m.onnx", threads=1, seed=seed)
    return [model.run(None, {"x": X}) for _ in range(calls)]


def assert_same(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        assert_array_equal(ours, theirs)


def test_a_module_and_the_run_command_draw_what_python_does(kpad_command):
    seed = 2**64 - 3
    run = emit_module(kpad_command, parse(RANDOM), f"--seed={seed}")
    [expected] = draws_in_python(seed, 1)
    assert_same(run(X), expected)
    kpad_command("run", "m.onnx", f"--seed={seed}", "--input=x=input0.npy", "--output=y.npz")
    assert_same(np.load("y.npz").values(), expected)


@pytest.mark.parametrize("seed", [None, 11])
def test_a_library_draws_what_python_does(kpad_command, seed):
    onnx.save(parse(RANDOM), "m.onnx")
    kpad_command("compile", "m.onnx", "--emit=so", *([f"--seed={seed}"] if seed else []))
    library, contexts = ctypes.CDLL(Path("m.so").absolute()), [ctypes.c_void_p() for _ in "12"]
    expected = draws_in_python(11, 2)

    def call(context):
        outputs = list(map(np.empty_like, expected[0]))
        assert library.m_run(context, *(array.ctypes for array in (X, *outputs))) == 0
        return outputs

    for threads, context in enumerate(contexts, 1):
        assert library.m_create(ctypes.byref(context), threads) == 0
    first, second = map(call, contexts)
    assert_array_equal(first[1], expected[0][1])
    for draws in (second, expected[0]):
        assert np.array_equal(first[0], draws[0]) == (seed is not None)
    for context in contexts:
        library.m_seed(context, ctypes.c_uint64(11))
        for outputs in expected:
            assert_same(call(context), outputs)
        library.m_destroy(context)
