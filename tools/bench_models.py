"""Times whole models against ONNX Runtime and OpenVINO. export_models.py writes a set of them."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from kpad.api import compile_artifact
from kpad.bench.compare import ROUNDS, Comparison, compare, cpu_name
from kpad.bench.engines import LIBRARY_PEERS
from kpad.bench.inputs import seeded_inputs
from kpad.bench.tables import markdown_table
from kpad.cli.common import progress_on_stderr
from kpad.runtime.artifact import Artifact

TOKEN_SHAPES = [(1, 16), (1, 128), (8, 128)]
# What a program that already uses NumPy waits for, kpad's own import included.
_LOAD = """
import sys, time, numpy
start = time.perf_counter()
import kpad
kpad.compile(sys.argv[1])
print(time.perf_counter() - start)
"""


def compile_and_load_seconds(path: Path) -> tuple[float, float]:
    """Each in a fresh process. The cache must not hold the model yet."""
    command = [sys.executable, "-c", _LOAD, str(path)]
    start = time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    compile_seconds = time.perf_counter() - start
    loads = [float(subprocess.check_output(command)) for _ in range(3)]
    return compile_seconds, statistics.median(loads)


def shape_sets(artifact: Artifact) -> list[dict[str, tuple[int, int]]]:
    """Several sizes for a model whose inputs are all batch by length; else the usual one."""
    inputs = artifact.signature.inputs
    if all([isinstance(dim, str) for dim in spec.shape] == [True, True] for spec in inputs):
        return [{spec.name: shape for spec in inputs} for shape in TOKEN_SHAPES]
    return [{}]


def speed_row(name: str, comparison: Comparison) -> list[str]:
    shape = next(iter(comparison.shapes.values()), ())
    peaks = [comparison.results[engine].peak_bytes for engine in ("kpad", "onnxruntime")]
    return [
        f"{name} {'x'.join(map(str, shape))}",
        str(comparison.threads),
        *comparison.time_cells(),
        f"{comparison.speedup:.2f}x",
        f"{comparison.kpad.error:.1e}",
        *(f"{peak / 1e6:.0f}" if peak else "-" for peak in peaks),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds the .onnx files")
    parser.add_argument("--models", nargs="+", metavar="NAME", help="default: all in the folder")
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    arguments = parser.parse_args()
    names = arguments.models or sorted(path.stem for path in arguments.folder.glob("*.onnx"))
    if not names:
        parser.error(f"{arguments.folder} holds no .onnx file")

    speed_rows, start_rows, ratios = [], [], []
    with progress_on_stderr() as progress, tempfile.TemporaryDirectory() as cache:
        os.environ["KPAD_CACHE_DIR"] = cache
        for name in names:
            path = arguments.folder / f"{name}.onnx"
            progress(f"compiling {name}")
            compiling, loading = compile_and_load_seconds(path)
            start_rows.append([name, f"{compiling:.1f}", f"{loading:.2f}"])
            artifact = compile_artifact(path)
            for shapes in shape_sets(artifact):
                for threads in arguments.threads:
                    comparison = compare(
                        artifact,
                        path,
                        seeded_inputs(artifact, shapes),
                        threads=threads,
                        peers=LIBRARY_PEERS,
                        memory=True,
                        rounds=arguments.rounds,
                    )
                    ratios.append(comparison.speedup)
                    speed_rows.append(speed_row(name, comparison))
                    progress(", ".join(speed_rows[-1]))

    header = ["model", "threads", "kpad ms", "ONNX Runtime ms", "OpenVINO ms", "speed-up", "error"]
    print(markdown_table([*header, "kpad MB", "ONNX Runtime MB"], speed_rows))
    print(
        f"\nOn {cpu_name()}, against the faster peer: geometric mean "
        f"{statistics.geometric_mean(ratios):.2f}x, lowest {min(ratios):.2f}x.\n"
    )
    print(markdown_table(["model", "compile s", "cached load s"], start_rows))


if __name__ == "__main__":
    main()
