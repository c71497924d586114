"""Kernels need little stack, and threads never share their scratch memory."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx_text import check, inputs_for, parse
from support import assert_close, run_onnxruntime

from kpad.ir.tools import run_iree_compile
from kpad.targets import find_target

TOOLS = Path(sys.executable).parent
COPIES = """float[200,600] a, float[600,200] b, float[4,96,128] q, float[4,128,96] k {
    y = MatMul(a, b) s = MatMul(q, k) p = Softmax(s) z = MatMul(p, q) }"""
ON_A_SMALL_STACK = """
import sys, threading, numpy, kpad
compiled = kpad.compile(sys.argv[1])._artifact.path
threading.stack_size(64 << 10)
def call():
    outputs = kpad.load(compiled, 2).run(None, dict(numpy.load(sys.argv[2])))
    numpy.savez(sys.argv[2], *outputs)
threading.Thread(target=call).start()
"""


@pytest.fixture
def model_file(tmp_path):
    onnx.save(parse(COPIES), path := tmp_path / "model.onnx")
    return path


def test_a_caller_with_a_small_stack(model_file, tmp_path):
    feeds = inputs_for(model := onnx.load(model_file))
    np.savez(arrays := tmp_path / "arrays.npz", **feeds)
    subprocess.run([sys.executable, "-c", ON_A_SMALL_STACK, model_file, arrays], check=True)
    assert_close(list(np.load(arrays).values()), run_onnxruntime(model, feeds))


def test_the_pipelines_output_in_irees_tools_with_default_flags(model_file, tmp_path):
    text = subprocess.check_output([TOOLS / "kpad-opt", model_file, "--kpad-cpu-pipeline"])
    (module := tmp_path / "m.vmfb").write_bytes(run_iree_compile(text, find_target("cpu").flags))
    feeds = inputs_for(model := onnx.load(model_file))
    command = [TOOLS / "iree-run-module", f"--module={module}", "--function=main"]
    for name, array in feeds.items():
        np.save(tmp_path / name, array)
        command.append(f"--input=@{tmp_path / name}.npy")
    outputs = [tmp_path / "y.npy", tmp_path / "z.npy"]
    subprocess.run([*command, *(f"--output=@{path}" for path in outputs)], check=True)
    assert_close(list(map(np.load, outputs)), run_onnxruntime(model, feeds))


def test_kernels_that_run_side_by_side_on_irees_workers():
    model = parse("""float[90,600] a, float[600,70] b, float[600,80] c, double[2,2] d {
        y = MatMul(a, b) z = MatMul(a, c) left_to_iree = MatMul(d, d) }""")
    check(model, *[{}] * 20)
