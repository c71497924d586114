"""Compiles and runs a model with the installed kpad's commands, in the current folder."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx

import kpad
from kpad.bench.compare import reference_outputs
from kpad.bench.llama_block import llama_block


def main() -> None:
    if not Path(kpad.__file__).is_relative_to(sys.prefix):
        sys.exit(f"kpad was imported from {kpad.__file__}, which is not an installed copy")
    block = llama_block(hidden=64, heads=4, kv_heads=2, intermediate=100)
    x = np.random.default_rng(0).standard_normal((1, 9, 64), np.float32)
    onnx.save(block, "block.onnx")
    np.save("x.npy", x)
    for program, *arguments in [
        ["kpad", "compile", "block.onnx", "-o", "block.kpad"],
        ["kpad", "run", "block.kpad", "--input", "x=x.npy", "--output", "y.npz"],
    ]:
        subprocess.run([Path(sys.executable).with_name(program), *arguments], check=True)
    subprocess.run(
        [Path(sys.executable).with_name("kpad-opt"), "-"], input=b"module {}", check=True
    )
    _, [expected] = reference_outputs(block, {"x": x})
    np.testing.assert_allclose(np.load("y.npz")["y"], expected, atol=1e-4)
    check_c_example()
    print(f"kpad works from {Path(kpad.__file__).parent}")


def check_c_example() -> None:
    """As an outside project, which finds kpad by PATH alone."""
    shutil.copytree(Path(__file__).parents[1] / "examples" / "c", "example")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    for arguments in (["-S", "example", "-B", "build"], ["--build", "build"]):
        subprocess.run(["cmake", *arguments], env={**os.environ, "PATH": path}, check=True)
    from_c = subprocess.check_output(["build/classify"], text=True)
    from_python = subprocess.check_output([sys.executable, "-I", "example/classify.py"], text=True)
    if not from_c or from_c != from_python:
        sys.exit(f"the C example printed\n{from_c}and Python printed\n{from_python}")


if __name__ == "__main__":
    main()
