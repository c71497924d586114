"""Each artifact in runtime/stored must load, run, explain and emit in every later kpad."""

import functools
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from c_programs import run_in_c
from cli.conftest import kpad_command  # noqa: F401
from emulation import emulate
from iree.compiler import ir
from stored_models import FOLDER, MODELS
from support import assert_close, needs_device

import kpad
from kpad.artifacts import load_artifact
from kpad.ir.context import new_context
from kpad.migrations.ir import _STEPS
from kpad.migrations.manifests import FORMAT
from kpad.runtime import artifact as artifacts
from kpad.runtime.artifact import Artifact, write_artifact
from kpad.runtime.compatibility import obstacle_to
from kpad.runtime.native import IREE_VERSION, tool
from kpad.targets import host_architecture

IS_THOROUGH = bool(os.environ.get("KPAD_ALL_STORED"))
FIXTURES = sorted(FOLDER.glob("*.kpad"))
# A library for C needs a CPU and static shapes.
STATIC = {"arm-int8", "convolution", "integers", "nbits", "other-cpus", "winograd"}


def marks_of(fixture):
    return needs_device("vulkan") if fixture.stem.endswith("gpus") else ()


each_fixture = pytest.mark.parametrize(
    "fixture", [pytest.param(path, id=path.stem, marks=marks_of(path)) for path in FIXTURES]
)


def stored_model(fixture):
    return MODELS[fixture.stem.partition("-")[2]]


def check(run, fixture, sizes=(1, 11)):
    """Returns the first output of the last call."""
    names = {spec.name for spec in Artifact(fixture).signature.inputs}
    for size in sizes:
        feeds, expected = stored_model(fixture).case(size)
        actual = run({name: feed for name, feed in feeds.items() if name in names})
        assert_close(actual[: len(expected)], expected, stored_model(fixture).tolerance)
    return actual[0]


def results_by_target(fixture, folder):
    """Checks each variant that this machine can run or emulate. The others must be refused."""
    results = {}
    for target in Artifact(fixture).targets:
        variant = load_artifact(fixture, target=target)
        if not obstacle_to(variant):
            model = kpad.load(fixture, threads=2, target=target)
            results[target] = check(lambda feeds, model=model: model.run(None, feeds), fixture)
            continue
        with pytest.raises(kpad.Error, match=r"it was built for|device"):
            kpad.load(fixture, target=target)
        if variant.architecture == "aarch64" != host_architecture():
            results[target] = check(emulate(variant, folder), fixture, [1])
    return results


@functools.cache
def migrations_of(fixture):
    """The steps that change its IR."""
    artifact, changing = Artifact(fixture), set()
    with new_context(), ir.Location.unknown():
        for target in artifact.targets:
            program = artifact.variant(target).program()
            module = ir.Module.parse(program.resolved_ir).operation
            for step in _STEPS:
                before = str(module)
                step(module, program.weights)
                if str(module) != before:
                    changing.add(step)
    return changing


def is_worth_compiling(fixture):
    """Whether it is old, and the first of its model's files to go through those migrations."""
    earlier = FIXTURES[: FIXTURES.index(fixture)]
    return Artifact(fixture).format < FORMAT and not any(
        migrations_of(fixture) <= migrations_of(other)
        for other in earlier
        if stored_model(other) is stored_model(fixture)
    )


def test_the_current_format_has_every_fixture():
    assert all((FOLDER / f"format{FORMAT}-{name}.kpad").exists() for name in MODELS)


@each_fixture
def test_it_runs_as_it_is_and_when_compiled_again(fixture, tmp_path, monkeypatch):
    before = results_by_target(fixture, tmp_path)
    if not (IS_THOROUGH or is_worth_compiling(fixture)):
        return
    monkeypatch.setattr(artifacts, "OLDEST_RUNNABLE_FORMAT", Artifact(fixture).format + 1)
    again = load_artifact(fixture)
    assert again.path != fixture
    assert again.targets == Artifact(fixture).targets
    after = results_by_target(fixture, tmp_path)
    # The weights were rounded once and for all, so the two agree far better than with the model.
    tolerance = max(stored_model(fixture).tolerance / 20, 1e-4)
    assert_close(list(after.values()), list(before.values()), tolerance)


def test_it_is_compiled_again_for_another_iree(tmp_path):
    fixture = FOLDER / "format1-matmul.kpad"
    program = replace(Artifact(fixture).program(), module=b"bytecode that no runtime reads now")
    write_artifact(program, path := tmp_path / fixture.name, iree_version="3.1.0")
    assert load_artifact(path).iree_version == IREE_VERSION
    results_by_target(path, tmp_path)


@each_fixture
def test_it_is_explained(fixture):
    artifact = Artifact(fixture)
    explanation = kpad.Model(artifact).explain()
    assert explanation.dispatches
    assert str(explanation) and explanation.to_json() and explanation.to_html()
    # The manifest and the IR have each been through their own migrations.
    listed = [
        (o.element, o.gap, o.panel, o.storage) for d in artifact.dispatches for o in d.operands
    ]
    operands = [operand for each in explanation.contractions for operand in each.operands]
    assert set(listed) <= {(o.element, o.gap, o.panel, o.storage) for o in operands}
    assert not any(operand.reason.startswith("blocked") for operand in operands)


def emits():
    """Each takes a compile, so by default each model's oldest file is emitted, in one kind."""
    oldest = {path.stem.partition("-")[2]: path for path in reversed(FIXTURES)}
    for number, path in enumerate(FIXTURES if IS_THOROUGH else sorted(oldest.values())):
        kinds = ["so", "c"] if path.stem.partition("-")[2] in STATIC else []
        kinds += ["vmfb", "asm"]
        for kind in kinds if IS_THOROUGH else [kinds[number % len(kinds)]]:
            yield pytest.param(path, kind, id=f"{path.stem}-{kind}", marks=marks_of(path))


@pytest.mark.parametrize(("fixture", "kind"), list(emits()))
def test_it_is_emitted(fixture, kind, kpad_command):  # noqa: F811
    artifact, output = Artifact(fixture), Path(f"m.{kind}")
    runs_here = artifact.driver == "local" and not obstacle_to(artifact)
    if kind == "so" and runs_here:
        check(run_in_c(artifact, Path.cwd()), fixture, [1])
    elif kind == "so" and "riscv64+v" in artifact.targets:  # which only a library can run on
        check(emulate(artifact.variant("riscv64+v"), Path.cwd()), fixture, [1])
    else:
        kpad_command("compile", fixture, f"--emit={kind}", "-o", output)
        assert output.stat().st_size > 1000
    if kind == "vmfb" and runs_here:
        check(lambda feeds: run_with_iree(artifact, feeds), fixture, [11])


def run_with_iree(artifact, feeds):
    command = [tool("iree-run-module"), "--module=m.vmfb", "--function=main"]
    for number, spec in enumerate(artifact.signature.inputs):
        array = feeds[spec.name]
        np.save(f"{number}.npy", array.view("b") if array.dtype == "B" else array)
        command.append(f"--input=@{number}.npy")
    outputs = [f"y{number}.npy" for number in range(len(artifact.signature.result_types))]
    subprocess.run([*command, *(f"--output=@{name}" for name in outputs)], check=True)
    return [np.load(name) for name in outputs]


def test_an_old_artifact_loads_without_the_compiler():
    script = (
        "import sys, kpad.artifacts, pathlib\n"
        "for path in sys.argv[1:]: kpad.artifacts.load_artifact(pathlib.Path(path)).program()\n"
        "assert not {'iree.compiler', 'onnx'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script, *FOLDER.glob("*-matmul.kpad")], check=True)


def test_axes_of_one_name_must_agree_in_format_2():
    """Its kernels take one size for them all, and would read out of bounds."""
    artifact = Artifact(FOLDER / "format2-attention.kpad")
    feeds, _ = MODELS["attention"].case(2)
    with pytest.raises(kpad.InputError, match="dim 'S' is 8 in input 'q' but 5 in input 'v'"):
        kpad.Model(artifact).run(None, feeds | {"v": feeds["v"][:, :, :5]})
