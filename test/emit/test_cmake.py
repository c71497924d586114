"""examples/c. tools/check_install.py also builds it against an installed kpad."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from support import run_onnxruntime

ROOT = Path(__file__).parents[2]


@pytest.mark.skipif(not shutil.which("cmake"), reason="it needs cmake")
def test_the_example_prints_pythons_numbers(tmp_path):
    source, build = shutil.copytree(ROOT / "examples/c", tmp_path / "my app"), tmp_path / "a build"
    kpad = Path(sys.executable).with_name("kpad")
    settings = [f"-Dkpad_DIR={ROOT / 'cmake'}", f"-DKPAD_EXECUTABLE={kpad}"]
    subprocess.run(["cmake", "-S", source, "-B", build, *settings], check=True)
    subprocess.run(["cmake", "--build", build], check=True)

    tokens = ["7", "0", "2", "2", "6", "1"]
    printed = subprocess.check_output([build / "classify", *tokens], env={}, text=True)
    in_python = [sys.executable, source / "classify.py", *tokens]
    assert printed == subprocess.check_output(in_python, text=True)
    model = onnx.parser.parse_model((source / "classifier.onnxtxt").read_text())
    [expected] = run_onnxruntime(model, {"tokens": np.array([tokens]).astype(np.int64)})
    np.testing.assert_allclose(np.array([printed.split()], np.float32), expected, atol=1e-6)
    assert b"python" not in subprocess.check_output(["ldd", build / "classify"]).lower()
