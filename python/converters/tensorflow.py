"""TensorFlow's SavedModel folders and TFLite files, through tf2onnx."""

import importlib.util
import subprocess
import sys
import tempfile
from pathlib import Path

import onnx

from kpad.errors import Error

_OPSET = "18"  # the newest that tf2onnx writes


def is_tensorflow(path: Path) -> bool:
    return path.suffix.lower() == ".tflite" or (path / "saved_model.pb").is_file()


def convert_tensorflow(path: Path) -> onnx.ModelProto:
    """In a process of its own, which takes TensorFlow's memory, threads and logging with it."""
    path.stat()  # a missing file is the more useful error
    if not all(map(importlib.util.find_spec, ("tensorflow", "tf2onnx"))):
        raise Error("reading it needs TensorFlow and tf2onnx: pip install 'kpad[tensorflow]'")
    source = f"--{'saved-model' if path.is_dir() else 'tflite'}={path.absolute()}"
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "model.onnx")
        command = ["-m", "tf2onnx.convert", source, f"--opset={_OPSET}", f"--output={output}"]
        done = subprocess.run(
            [sys.executable, *command], capture_output=True, check=False, cwd=folder
        )
        if done.returncode:
            lines = done.stderr.decode(errors="replace").strip().splitlines() or ["it crashed"]
            raise Error(f"tf2onnx could not convert it: {lines[-1][:400]}")
        return onnx.load(output)
