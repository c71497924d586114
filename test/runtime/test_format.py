"""Each formatN.kpad, from tools/make_format_fixture.py, must load in every later kpad."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kpad
from kpad.api import load_artifact
from kpad.runtime.artifact import FORMAT, Artifact, write_artifact
from kpad.targets import host_cpu_features

FIXTURES = [Path(__file__).with_name(f"format{n}.kpad") for n in range(1, FORMAT + 1)]
WEIGHT = (np.arange(120, dtype=np.float32) % 7 - 3).reshape(6, 20)
BIAS = np.arange(20, dtype=np.float32) - 10


def check(path):
    if not {"avx2", "fma"} <= host_cpu_features():
        with pytest.raises(kpad.Error, match="it was built for"):
            kpad.load(path)
        return
    model = kpad.load(path)
    for rows in (1, 11):
        x = np.random.default_rng(rows).integers(-5, 5, (rows, 6)).astype(np.float32)
        assert_array_equal(model.run(None, {"x": x})[0], np.maximum(x @ WEIGHT + BIAS, 0))


@pytest.mark.parametrize("fixture", FIXTURES, ids=lambda path: path.name)
def test_the_fixture_runs(fixture):
    check(fixture)


@pytest.mark.parametrize("fixture", FIXTURES, ids=lambda path: path.name)
def test_the_fixture_is_compiled_again_for_another_iree(fixture, tmp_path):
    artifact = Artifact(fixture)
    programs = [
        replace(artifact.variant(name).program(), module=b"bytecode that no runtime reads now")
        for name in artifact.targets
    ]
    write_artifact(programs, tmp_path / "old.kpad", iree_version="3.1.0")
    check(tmp_path / "old.kpad")
    assert load_artifact(tmp_path / "old.kpad").targets == artifact.targets
