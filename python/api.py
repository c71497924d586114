"""`kpad.compile` and `kpad.load`. The compiler is imported only when the cache has no answer."""

from __future__ import annotations

import hashlib
import operator
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, get_args

from kpad.errors import Error
from kpad.plugins import OPERATOR_TOKENS
from kpad.program import Precision, Program
from kpad.runtime.artifact import Artifact, is_artifact
from kpad.runtime.cache import cached, stamp
from kpad.runtime.devices import thread_count
from kpad.runtime.model import Model, checked_seed, start_model
from kpad.runtime.snapshots import open_snapshot
from kpad.targets import find_target
from kpad.targets.catalog import find_targets
from kpad.tuning.selection import find_tuning

if TYPE_CHECKING:
    import onnx
    import torch

__all__ = ["Model", "compile", "load"]

Padding: TypeAlias = Literal["auto", "always", "never"]
Progress: TypeAlias = Callable[[str], None]
Shapes: TypeAlias = Mapping[str, Sequence[int]]
Targets: TypeAlias = str | Sequence[str]
Batch: TypeAlias = str | os.PathLike[str] | Mapping[str, Any]  # inputs by name, or an .npz of them
Calibration: TypeAlias = Batch | Iterable[Batch]


def silent(message: str) -> None:
    """The `Progress` that shows nothing."""


def compile(
    model: str | os.PathLike[str] | onnx.ModelProto | torch.nn.Module,
    target: Targets = "cpu",
    threads: int | None = None,
    *,
    shapes: Shapes | None = None,
    padding: Padding = "auto",
    precision: Precision = "f32",
    calibration: Calibration | None = None,
    example_inputs: Any = None,
    dynamic_shapes: Any = None,
    vscale: int | None = None,
    tuning_log: str | os.PathLike[str] | None = None,
    tuning_cpu: str | None = None,
    seed: int | None = None,
) -> Model:
    """Compiles a model, or finds the result in the cache.

    With a list of targets, the model runs on the best one that a machine has.
    `shapes` fixes the shapes of the inputs that it names; other dims stay dynamic.
    A `precision` other than f32 rounds the operands of matmuls and convolutions.
    With int8, `calibration` gives inputs from which the activations' scales are fixed.
    A PyTorch module is traced with `example_inputs` and `dynamic_shapes`, as by `torch.export`.
    `vscale` specializes a target with scalable vectors for a length of that many times 128 bits.
    `tuning_log` is from `kpad tune`; `tuning_cpu` picks another CPU's schedules from it.
    `threads` defaults to every core that the process may use.
    With a `seed`, random ops draw the same sequence each time that the model is compiled or loaded.
    """
    threads, seed = thread_count(threads), checked_seed(seed)
    find_targets(target, vscale)  # refuses a wrong name before any long work
    if example_inputs is not None or hasattr(model, "named_parameters"):
        from kpad.converters.pytorch import export_module

        model = export_module(model, example_inputs, dynamic_shapes)
    source = Path(model) if isinstance(model, str | os.PathLike) else model
    if calibration is not None:
        from kpad.calibration import calibrate

        _identity(source)  # refuses what is not a model
        source = calibrate(source, calibration, precision, _checked_shapes(shapes or {})).model
        precision = "f32"  # of all that the calibration has left
    artifact = compile_artifact(
        source,
        target=target,
        shapes=shapes,
        padding=padding,
        precision=precision,
        vscale=vscale,
        tuning_log=tuning_log,
        tuning_cpu=tuning_cpu,
    )
    name = str(source) if isinstance(source, Path) else source.graph.name or "model"
    return (start_model if target == "cpu" else Model)(artifact, threads, name, seed)


def load(
    path: str | os.PathLike[str],
    threads: int | None = None,
    *,
    target: str | None = None,
    seed: int | None = None,
) -> Model:
    """Loads what `Model.save` or `kpad compile` wrote.

    Of several targets it takes the best that this machine has, or else `target`.
    `seed` is for random ops, as in `compile`. An artifact stores none.
    """
    threads, seed = thread_count(threads), checked_seed(seed)
    if not isinstance(path, str | os.PathLike):
        raise Error(f"kpad.load takes a path, not {type(path).__name__}")
    return start_model(load_artifact(Path(path), target=target), threads, os.fspath(path), seed)


def compile_artifact(
    source: Path | onnx.ModelProto,
    *,
    target: Targets = "cpu",
    shapes: Shapes | None = None,
    padding: Padding = "auto",
    precision: Precision = "f32",
    vscale: int | None = None,
    tuning_log: str | os.PathLike[str] | None = None,
    tuning_cpu: str | None = None,
    progress: Progress = silent,
) -> Artifact:
    for name, value, kind in (("padding", padding, Padding), ("precision", precision, Precision)):
        if value not in get_args(kind):
            raise Error(f"{name} is {value!r}; it must be one of {', '.join(get_args(kind))}")
    fixed = _checked_shapes(shapes or {})
    targets = find_targets(target, vscale)
    # For `cpu`, only this machine's own schedules will do.
    names = ["cpu"] if target in ("cpu", ["cpu"]) and not vscale else [t.name for t in targets]
    tunings = [find_tuning(tuning_log, name, tuning_cpu) for name in names]

    def build() -> list[Program]:
        from kpad.pipelines.compiler import compile_program

        return [
            compile_program(
                source,
                target=described.name,
                shapes=fixed or None,
                padding=padding,
                precision=precision,
                progress=progress,
                tuning=tuning,
            )
            for described, tuning in zip(targets, tunings, strict=True)
        ]

    def data_files() -> list[Path]:
        progress("loading the compiler")
        from kpad.frontend import external_files

        return external_files(source)

    options = [[t.fingerprint for t in targets], sorted(fixed.items()), padding, precision]
    options += [tuning.identity for tuning in tunings]
    return cached([_identity(source), options, OPERATOR_TOKENS], build, data_files)


def load_artifact(path: Path, progress: Progress = silent, target: str | None = None) -> Artifact:
    artifact = open_snapshot(path)
    if artifact.needs_recompiling:
        artifact = _recompiled(artifact, progress)
    return artifact if target is None else variant_for(artifact, target, path)


def variant_for(artifact: Artifact, target: str, path: Path) -> Artifact:
    if target == "cpu" and artifact.driver == "local":
        return artifact
    if (
        target not in artifact.targets
        and (target := find_target(target).name) not in artifact.targets
    ):
        raise Error(f"{path}: it is compiled for {', '.join(artifact.targets)}, not for {target}")
    return artifact.variant(target)


def _recompiled(artifact: Artifact, progress: Progress) -> Artifact:
    programs = [artifact.variant(target).program() for target in artifact.targets]

    def build() -> list[Program]:
        progress(f"compiling again what IREE {artifact.iree_version} compiled")
        from kpad.pipelines.compiler import recompile

        return [recompile(program) for program in programs]

    fingerprints = [program.described().fingerprint for program in programs]
    identity = ["recompiled", stamp(artifact.path), artifact.header.hex(), fingerprints]
    return cached(identity, build)


def _identity(source: Path | onnx.ModelProto) -> object:
    if isinstance(source, Path):
        identity = stamp(source)
        if is_artifact(source):
            raise Error(f"{source}: it is a compiled artifact; use `kpad run` or kpad.load")
        return identity
    if type(source).__name__ != "ModelProto":
        raise Error(f"kpad.compile takes a path or an onnx.ModelProto, not {type(source).__name__}")
    from google.protobuf.message import EncodeError

    try:
        return hashlib.sha256(source.SerializeToString()).hexdigest()
    except (EncodeError, ValueError):
        raise Error(
            "the ModelProto is over protobuf's limit of 2 GB; "
            "save it with external data and pass its path"
        ) from None


def _checked_shapes(shapes: Shapes) -> dict[str, tuple[int, ...]]:
    try:
        fixed = {str(name): tuple(map(operator.index, dims)) for name, dims in shapes.items()}
        if all(0 <= dim < 1 << 63 for dims in fixed.values() for dim in dims):
            return fixed
    except (TypeError, AttributeError):
        pass
    raise Error(f"shapes is {shapes!r}; it must map input names to sizes, as {{'x': (1, 128)}}")
