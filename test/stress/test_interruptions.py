"""Ctrl-C, kills, full disks, crashes and rival processes, on real compilations."""

import os
import re
import signal
import subprocess
import sys

import onnx
import pytest
from onnx_text import inputs_for, parse
from support import assert_close, run_onnxruntime

import kpad
from kpad.ir import tools

MODEL = parse("float[N,64] x, float[64,2048] W { y = MatMul(x, W) }")
COMMAND = "from kpad.cli.main import main; sys.exit(main(['compile', 'model.onnx']))"
# The signal comes when a file is written but not yet in its place.
SIGNAL_AT_SYNC = "os.fsync = lambda file: os.kill(os.getpid(), {})"
# Writes then fail part of the way, as on a full disk.
FULL_DISK = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (400_000, 400_000))"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KPAD_CACHE_DIR", str(tmp_path / "cache"))
    onnx.save(MODEL, "model.onnx")
    return tmp_path


def start(*statements):
    script = "\n".join(["import os, sys", *statements])
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-B", "-c", script], text=True, **pipes)


def assert_right(model):
    feeds = inputs_for(MODEL)
    assert_close(model.run(None, feeds), run_onnxruntime(MODEL, feeds))


def assert_stops(trouble, status, message):
    process = start(trouble, COMMAND)
    _, errors = process.communicate()
    assert (process.returncode, "Traceback" in errors) == (status, False), errors
    assert message in errors


@pytest.mark.parametrize(
    ("trouble", "status", "message"),
    [
        (SIGNAL_AT_SYNC.format(int(signal.SIGINT)), 130, ""),
        (SIGNAL_AT_SYNC.format(int(signal.SIGKILL)), -signal.SIGKILL, ""),
        (FULL_DISK, 1, "cannot write it: File too large"),
    ],
    ids=["Ctrl-C", "kill", "full disk"],
)
def test_an_interrupted_write_leaves_nothing_broken(folder, trouble, status, message):
    artifact = folder / "model.kpad"
    artifact.write_bytes(b"the old one")
    assert_stops(trouble, status, message)  # while it writes the cache's entry
    assert not list(folder.glob("cache/**/[!.]*.kpad"))
    assert_right(kpad.compile("model.onnx"))
    assert_stops(trouble, status, message)  # while it writes the artifact
    assert artifact.read_bytes() == b"the old one"
    assert not list(folder.rglob("*.partial"))


def test_processes_share_one_compilation(folder):
    script = """
import pathlib, kpad.api
kpad.api.compile_artifact(pathlib.Path("model.onnx"), progress=print).save(pathlib.Path("{}.kpad"))
"""
    processes = [start(script.format(number)) for number in range(3)]
    reports = [process.communicate() for process in processes]
    assert [process.returncode for process in processes] == [0, 0, 0], reports
    assert sum("compiling with IREE" in output for output, _ in reports) == 1
    for number in range(3):
        assert_right(kpad.load(f"{number}.kpad"))


@pytest.mark.parametrize(
    "ending", ["kill -SEGV $$", "echo 'LLVM ERROR: Cannot select' >&2; exit 1"]
)
def test_a_crash_in_iree_is_an_error_with_a_reproducer(folder, monkeypatch, ending):
    real, fake = tools.find_tool("iree-compile"), folder / "crash"
    fake.write_text(f"#!/bin/sh\nulimit -c 0\n{ending}\n")
    fake.chmod(0o755)
    monkeypatch.setattr(tools, "find_tool", lambda name: fake)
    monkeypatch.setattr("tempfile.tempdir", str(folder))
    with pytest.raises(kpad.Error, match=r"crashed \((SIGSEGV|LLVM ERROR)") as failure:
        kpad.compile("model.onnx")
    assert not list(folder.glob("cache/**/*.kpad"))
    [command] = re.findall("to reproduce: (.*)", str(failure.value))
    path = {"PATH": os.pathsep.join([os.path.dirname(real), os.environ["PATH"]])}
    assert subprocess.check_output(command, shell=True, env=os.environ | path)


def test_any_damaged_byte_is_refused_or_is_padding(folder):
    kpad.compile("model.onnx").save("model.kpad")
    contents, refused = (folder / "model.kpad").read_bytes(), 0
    for offset in (offsets := range(0, len(contents), len(contents) // 100)):
        damaged = bytearray(contents)
        damaged[offset] ^= 0x40
        (path := folder / f"{offset}.kpad").write_bytes(damaged)
        try:
            assert_right(kpad.load(path, threads=1))
        except kpad.Error:
            refused += 1
    assert refused >= len(offsets) - 5


def test_loading_unpickles_nothing(folder):
    kpad.compile("model.onnx").save("model.kpad")
    process = start(
        "import kpad, numpy, pickle",
        "pickle.load = pickle.loads = pickle.Unpickler = None",
        "sys.addaudithook(lambda event, _: event.startswith('pickle') and os._exit(3))",
        "kpad.load('model.kpad'), kpad.compile('model.onnx')",
    )
    assert (process.communicate()[1], process.returncode) == ("", 0)
