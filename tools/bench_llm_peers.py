"""Runs the programs of llama.cpp, or of a fork such as ik_llama.cpp, for bench_llm.py."""

import itertools
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from kpad.base.weights import Array

# What changes speed and not precision: flash attention, and a fork's repacking of the weights.
_CHOICES: list[list[tuple[str, ...]]] = [
    [("-fa", "0"), ("-fa", "1")],
    [(), ("-rtr", "1"), ("-rtr", "1", "-mqkv", "1")],
]
_PINNED = {"OMP_PROC_BIND": "true"}  # or its threads often share a core


@dataclass(frozen=True)
class Peer:
    """A `llama-bench`, with a file and one choice of settings."""

    program: Path
    file: Path
    settings: tuple[str, ...]

    def time(self, threads: int, prompt: int, generated: int) -> dict[str, float]:
        """Tokens a second, for the prompt and for the tokens after it."""
        tests: list[list[object]] = [["-p", prompt, "-n", 0, "-gp", f"{prompt},{generated}"]]
        if "-gp" not in _help(self.program):
            tests = [["-p", prompt, "-n", 0], ["-p", 0, "-n", generated, "-d", prompt]]
        figures = {"bytes": float(self.file.stat().st_size), "peak": 0.0}
        for test in tests:
            options = ["-t", threads, "-r", 1, "-o", "json", *self.settings, *test]
            output, peak = _run(self.program, "-m", self.file, *options)
            figures["peak"] = max(figures["peak"], peak)
            for run in json.loads(output[output.index("[\n") :]):
                figures["decode" if run["n_gen"] else "prefill"] = run["avg_ts"]
        return figures


def candidates(program: Path, file: Path) -> list[Peer]:
    known = [[each for each in ways if set(each[::2]) <= _help(program)] for ways in _CHOICES]
    return [Peer(program, file, sum(chosen, ())) for chosen in itertools.product(*known)]


def log_probabilities(
    llama_bench: Path, file: Path, text: str, length: int, count: int
) -> tuple[Array, Array]:
    """Passages of tokens, and what `llama-perplexity` predicts within the second half of each."""
    with tempfile.TemporaryDirectory() as folder:
        source, saved = Path(folder, "text"), Path(folder, "logits")
        source.write_text(text, encoding="utf-8")
        options = ["-f", source, "-c", length, "--chunks", count, "--kl-divergence-base", saved]
        _run(llama_bench.with_name("llama-perplexity"), "-m", file, *options)
        with saved.open("rb") as stream:
            length, vocabulary, count = np.fromfile(stream, np.int32, 3, offset=len("_logits_"))
            tokens = np.fromfile(stream, np.int32, count * length).reshape(count, length)
            fields = [("step", "f4"), ("least", "f4"), ("codes", "u2", vocabulary + vocabulary % 2)]
            rows = np.fromfile(stream, np.dtype(fields))
    return tokens, rows["codes"][:, :vocabulary] * rows["step"][:, None] + rows["least"][:, None]


@cache
def _help(program: Path) -> set[str]:
    return set(_run(program, "--help")[0].replace(",", " ").split())


def _run(*words: object) -> tuple[str, float]:
    """The program's output, and its largest resident size in bytes."""
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        command = list(map(str, words))
        child = subprocess.Popen(command, stdout=output, stderr=errors, env=_PINNED | os.environ)
        _, child.returncode, usage = os.wait4(child.pid, 0)
        if child.returncode:
            errors.seek(0)
            sys.exit(f"{' '.join(command)} failed:\n{errors.read()[-2000:]}")
        output.seek(0)
        return output.read(), usage.ru_maxrss * 1024
