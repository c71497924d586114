"""Writes the artifact of the current format that every later kpad must load.

Run it once for a format. A fixture of a released format never changes.
"""

from pathlib import Path

import numpy as np

from kpad.api import compile_artifact
from kpad.bench.graph import Graph
from kpad.runtime.artifact import FORMAT


def main() -> None:
    # test/runtime/test_format.py computes the same with NumPy.
    weight = (np.arange(120, dtype=np.float32) % 7 - 3).reshape(6, 20)
    bias = np.arange(20, dtype=np.float32) - 10
    graph = Graph()
    product = graph.op("MatMul", "x", graph.constant(weight))
    graph.op("Relu", graph.op("Add", product, graph.constant(bias)), name="y")
    model = graph.model({"x": ["rows", 6]}, {"y": ["rows", 20]})
    path = Path(__file__).parents[1] / "test" / "runtime" / f"format{FORMAT}.kpad"
    compile_artifact(model, target=["x86_64+avx2", "x86_64+avx512"]).save(path)
    print(f"wrote {path}")


if __name__ == "__main__":
    main()
