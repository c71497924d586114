"""Runs IREE's compiler in a process of its own, so that its crashes become errors."""

import os
import shlex
import signal
import subprocess
import tempfile
from collections.abc import Sequence
from functools import cache
from io import BytesIO
from pathlib import Path

from iree.compiler import ir, version
from iree.compiler.tools.binaries import find_tool

from kpad.base.errors import CompilerError

# By default IREE narrows f64 silently, and then misreads f64 arguments.
_KEEP_PRECISION = ["--iree-input-demote-f64-to-f32=false"]
# IREE has no flag for a plain object file, but it can leave the linker's input behind.
_TO_OBJECT = [
    "--compile-from=executable-configurations",  # Plain loops need no strategy.
    "--compile-to=hal",
    "--emit-mlir-bytecode",
    "--iree-llvmcpu-keep-linker-artifacts",
    "--mlir-disable-threading",
    "--verify=false",
]
_EMPTY_EXECUTABLE = "hal.executable.source public @kernels { builtin.module {} }"
_FRONT_END_DIALECTS = (b"chlo", b"stablehlo", b"tm_tensor", b"torch", b"torch_c", b"tosa", b"vhlo")
BYTECODE_MAGIC = b"ML\xefR"
_FATAL = "LLVM ERROR"  # LLVM then exits as it does for a fault in the input
_SHOWN_LINES = 6
_SHOWN_COLUMNS = 400


def run_iree_compile(mlir: str | bytes, flags: Sequence[str]) -> bytes:
    source = mlir.encode() if isinstance(mlir, str) else mlir
    return _run("iree-compile", source, [*_KEEP_PRECISION, *_input_flags(source, flags), *flags])


def _input_flags(source: bytes, flags: Sequence[str]) -> list[str]:
    """Turns IREE's front ends off for a module that does not even mention their dialects.

    They load a thousand ops, whose patterns each clean-up then collects anew.
    """
    if any(flag.startswith(("--iree-input-type=", "--compile-from=")) for flag in flags):
        return []
    end = b"\0" if source.startswith(BYTECODE_MAGIC) else b"."  # of a dialect's name
    is_needed = any(name + end in source for name in _FRONT_END_DIALECTS)
    return [] if is_needed else ["--iree-input-type=none"]


def run_iree_opt(source: bytes, flags: Sequence[str]) -> bytes:
    return _run("iree-opt", source, flags)


def compile_to_object(functions: str, flags: Sequence[str], scratch: Path) -> bytes:
    """Compiles the text of functions for a CPU, on one core."""
    before, opening, after = _empty_executable(tuple(flags)).rpartition("builtin.module {")
    tool, source = "iree-compile", f"{before}{opening}\n{functions}{after}".encode()
    arguments = [*_KEEP_PRECISION, *flags, *_TO_OBJECT]
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        # A thread that fed a pipe would wait for the GIL after each page.
        (file := Path(folder, "kernels.mlir")).write_bytes(source)
        done = subprocess.run(
            [find_tool(tool), file, *arguments, "-o", Path(folder, "output")],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            check=False,
            env={**os.environ, "TMPDIR": folder},
        )
        _output(done, tool, source, arguments)
        [made] = Path(folder).glob("*.o")
        return made.read_bytes()


@cache
def _empty_executable(flags: tuple[str, ...]) -> str:
    """It has IREE's description of the target that the flags name."""
    return run_iree_compile(_EMPTY_EXECUTABLE, [*flags, "--compile-to=executable-sources"]).decode()


def compiler_identity() -> list[object]:
    """What decides the result of `compile_to_object` besides its arguments, as JSON."""
    tool = str(find_tool("iree-compile"))
    return [version.VERSION, version.REVISIONS, tool, _KEEP_PRECISION, _TO_OBJECT]


def bytecode_of(module: ir.Operation) -> bytes:
    module.write_bytecode(stream := BytesIO())
    return stream.getvalue()


def _run(tool: str, source: bytes, arguments: Sequence[str]) -> bytes:
    command = [find_tool(tool), "-", *arguments]
    done = subprocess.run(command, input=source, capture_output=True, check=False)
    return _output(done, tool, source, arguments)


def _output(
    done: subprocess.CompletedProcess[bytes], tool: str, source: bytes, arguments: Sequence[str]
) -> bytes:
    if done.returncode == 0:
        return done.stdout
    lines = done.stderr.decode(errors="replace").splitlines()
    fatal = [line[:_SHOWN_COLUMNS] for line in lines if line.startswith(_FATAL)]
    if done.returncode < 0 or fatal:
        cause = fatal[0] if fatal else _signal_name(-done.returncode)
        raise CompilerError(
            f"IREE's compiler crashed ({cause}); {_reproducer(tool, source, arguments)}"
        )
    shown = ([line for line in lines if "error:" in line] or lines)[:_SHOWN_LINES]
    raise CompilerError(
        "\n  ".join(["IREE could not compile it:", *(s[:_SHOWN_COLUMNS] for s in shown)])
    )


def _signal_name(number: int) -> str:
    return {known.value: known.name for known in signal.Signals}.get(number, f"signal {number}")


def _reproducer(tool: str, source: bytes, arguments: Sequence[str]) -> str:
    """Saves the input, and returns the command that repeats the crash on it."""
    try:
        with tempfile.NamedTemporaryFile(
            prefix="kpad-crash-", suffix=".mlir", delete=False
        ) as file:
            file.write(source)
    except OSError as failure:
        return f"its input could not be saved: {failure.strerror}"
    return f"to reproduce: {shlex.join([tool, file.name, *arguments])}"
