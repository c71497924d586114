"""Runs a model on each instruction set: natively, or AArch64 under qemu."""

import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import kpad
from kpad.api import compile_artifact
from kpad.runtime.session import parameter_index
from kpad.targets import find_target, host_architecture, host_cpu_features

ARM_LIBRARIES = "/usr/aarch64-linux-gnu"


def emulated(model, target, folder, **options):
    runtime = os.environ.get("KPAD_ARM_RUNTIME")
    if not (runtime and shutil.which("qemu-aarch64") and target.startswith("aarch64")):
        pytest.skip(f"this machine cannot run {target}; see docs/kernels.md")
    artifact = compile_artifact(model, target=target, **options)
    (folder / "module.vmfb").write_bytes(artifact.module.data)
    parameter_index(artifact.weight_bytes).create_archive_file(str(folder / "weights.irpa"))
    results = [folder / f"result{n}.npy" for n in range(len(artifact.signature.outputs))]

    def run(feeds):
        command = ["qemu-aarch64", "-L", ARM_LIBRARIES, "-cpu", "max"]
        command += [Path(runtime, "iree/_runtime_libs/iree-run-module"), "--module=module.vmfb"]
        command += ["--function=main", "--parameters=model=weights.irpa", "--device=local-task"]
        command += ["--task_topology_group_count=2", "--task_worker_stack_size=2097152"]
        for number, spec in enumerate(artifact.signature.inputs):
            array = feeds[spec.name]
            np.save(folder / f"{number}.npy", array.view("b") if array.dtype == "B" else array)
            command.append(f"--input=@{number}.npy")
        subprocess.run(
            [*command, *(f"--output=@{path}" for path in results)], cwd=folder, check=True
        )
        return [np.load(path) for path in results]

    return run


@pytest.fixture
def build(tmp_path):
    """`build(model, target)` gives a function from inputs to outputs."""

    def compile_for(model, target, **options):
        described = find_target(target)
        has_features = host_cpu_features().issuperset(described.cpu_features)
        if described.architecture != host_architecture() or not has_features:
            return emulated(model, target, tmp_path, **options)
        compiled = kpad.compile(model, target, **options)
        return lambda feeds: compiled.run(None, feeds)

    return compile_for
