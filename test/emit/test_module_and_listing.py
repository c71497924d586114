"""--emit vmfb and --emit asm."""

import re
import shlex
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx_text import inputs_for, parse
from support import assert_close, run_onnxruntime

from kpad.emit import vmfb
from kpad.runtime.native import tool

LAYER = "float[N,300] x, float[300,10] W, float[10] B { m = MatMul(x, W) y = Add(m, B) }"


@pytest.mark.parametrize("weights_inside", [True, False])
def test_the_printed_command_runs_the_module(kpad_command, monkeypatch, weights_inside):
    model = parse(LAYER)
    onnx.save(model, "my layer.onnx")
    if not weights_inside:
        monkeypatch.setattr(vmfb, "MOST_BYTES_INSIDE", 1000)
    printed = kpad_command("compile", "my layer.onnx", "--emit=vmfb")
    assert Path("my layer.irpa").exists() != weights_inside
    program, *arguments = shlex.split(printed.partition("to run it: ")[2])
    feeds = inputs_for(model, N=37)
    np.save("input0.npy", feeds["x"])
    subprocess.run([tool(program), *arguments, "--output=@y.npy"], check=True)
    assert_close([np.load("y.npy")], run_onnxruntime(model, feeds))


@pytest.mark.parametrize(
    ("target", "file", "pattern"),
    [
        ("aarch64-linux-gnu+neon", "m.s", r"fmla\s+v\d+\.4s"),
        ("riscv64+v", "m.s", r"vfmacc\.vf"),
        ("cuda", "m.ptx", r"\.target sm_80"),
        ("vulkan", "m.spirv.mlir", r"spirv\.EntryPoint"),
        ("metal", "m.metal", r"kernel void"),
    ],
)
def test_listings(kpad_command, target, file, pattern):
    onnx.save(parse("float[2,16] x, float[16,16] W { y = MatMul(x, W) }"), "m.onnx")
    kpad_command("compile", "m.onnx", "--emit=asm", "--target", target)
    listing = Path(file).read_text()
    assert re.search(pattern, listing) and "<unknown>" not in listing


def test_a_listing_says_when_it_is_not_the_real_code(kpad_command, monkeypatch):
    onnx.save(parse("float[6,16] x { y = Neg(x) }"), "m.onnx")
    kpad_command("compile", "m.onnx", "--target=aarch64+neon")
    monkeypatch.setenv("PATH", "")
    kpad_command("compile", "m.kpad", "--emit=asm")
    assert re.match(r"(?s)/\* No disassembler.*fneg", Path("m.s").read_text())
