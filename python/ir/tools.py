"""Runs IREE's compiler in a process of its own, so that its crashes become errors."""

import shlex
import signal
import subprocess
import tempfile
from collections.abc import Sequence

from iree.compiler.tools.binaries import find_tool

from kpad.errors import Error

# By default IREE narrows f64 silently, and then misreads f64 arguments.
_KEEP_PRECISION = ["--iree-input-demote-f64-to-f32=false"]
_SHOWN_LINES = 6
_SHOWN_COLUMNS = 400


def run_iree_compile(mlir: str | bytes, flags: Sequence[str]) -> bytes:
    source = mlir.encode() if isinstance(mlir, str) else mlir
    done = subprocess.run(
        [find_tool("iree-compile"), "-", *_KEEP_PRECISION, *flags],
        input=source,
        capture_output=True,
        check=False,
    )
    if done.returncode == 0:
        return done.stdout
    if done.returncode < 0:
        with tempfile.NamedTemporaryFile(
            prefix="kpad-crash-", suffix=".mlir", delete=False
        ) as file:
            file.write(source)
        raise Error(
            f"IREE's compiler crashed ({signal.Signals(-done.returncode).name}); to reproduce: "
            + shlex.join(["iree-compile", file.name, *_KEEP_PRECISION, *flags])
        )
    lines = done.stderr.decode(errors="replace").splitlines()
    shown = ([line for line in lines if "error:" in line] or lines)[:_SHOWN_LINES]
    raise Error("\n  ".join(["IREE could not compile it:", *(s[:_SHOWN_COLUMNS] for s in shown)]))
