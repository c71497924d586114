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
from kpad.runtime.model import Model, start_model
from kpad.targets import find_target

if TYPE_CHECKING:
    import onnx
    import torch

__all__ = ["Model", "compile", "load"]

Padding: TypeAlias = Literal["auto", "always", "never"]
Progress: TypeAlias = Callable[[str], None]
Shapes: TypeAlias = Mapping[str, Sequence[int]]
Batch: TypeAlias = str | os.PathLike[str] | Mapping[str, Any]  # inputs by name, or an .npz of them
Calibration: TypeAlias = Batch | Iterable[Batch]


def silent(message: str) -> None:
    """The `Progress` that shows nothing."""


def compile(
    model: str | os.PathLike[str] | onnx.ModelProto | torch.nn.Module,
    target: str = "cpu",
    threads: int | None = None,
    *,
    shapes: Shapes | None = None,
    padding: Padding = "auto",
    precision: Precision = "f32",
    calibration: Calibration | None = None,
    example_inputs: Any = None,
    dynamic_shapes: Any = None,
    vscale: int | None = None,
) -> Model:
    """Compiles a model, or finds the result in the cache.

    `shapes` fixes the shapes of the inputs that it names; other dims stay dynamic.
    A `precision` other than f32 rounds the operands of matmuls and convolutions.
    With int8, `calibration` gives inputs from which the activations' scales are fixed.
    A PyTorch module is traced with `example_inputs` and `dynamic_shapes`, as by `torch.export`.
    `vscale` specializes a target with scalable vectors for a length of that many times 128 bits.
    `threads` defaults to every core that the process may use.
    """
    threads = thread_count(threads)
    if vscale is not None:
        target = find_target(target, vscale).name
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
        source, target=target, shapes=shapes, padding=padding, precision=precision
    )
    name = str(source) if isinstance(source, Path) else source.graph.name or "model"
    return (start_model if target == "cpu" else Model)(artifact, threads, name)


def load(path: str | os.PathLike[str], threads: int | None = None) -> Model:
    """Loads what `Model.save` or `kpad compile` wrote."""
    threads = thread_count(threads)
    if not isinstance(path, str | os.PathLike):
        raise Error(f"kpad.load takes a path, not {type(path).__name__}")
    return start_model(load_artifact(Path(path)), threads, os.fspath(path))


def compile_artifact(
    source: Path | onnx.ModelProto,
    *,
    target: str = "cpu",
    shapes: Shapes | None = None,
    padding: Padding = "auto",
    precision: Precision = "f32",
    progress: Progress = silent,
) -> Artifact:
    for name, value, kind in (("padding", padding, Padding), ("precision", precision, Precision)):
        if value not in get_args(kind):
            raise Error(f"{name} is {value!r}; it must be one of {', '.join(get_args(kind))}")
    fixed = _checked_shapes(shapes or {})

    def build() -> Program:
        from kpad.pipelines.compiler import compile_program

        return compile_program(
            source,
            target=target,
            shapes=fixed or None,
            padding=padding,
            precision=precision,
            progress=progress,
        )

    def data_files() -> list[Path]:
        progress("loading the compiler")
        from kpad.frontend import external_files

        return external_files(source)

    options = [target, find_target(target).fingerprint, sorted(fixed.items()), padding, precision]
    return cached([_identity(source), options, OPERATOR_TOKENS], build, data_files)


def load_artifact(path: Path, progress: Progress = silent) -> Artifact:
    artifact = Artifact(path)
    if not artifact.needs_recompiling:
        return artifact

    def build() -> Program:
        progress(f"compiling again what IREE {artifact.iree_version} compiled")
        from kpad.pipelines.compiler import recompile

        return recompile(artifact.program())

    return cached(["recompiled", stamp(path), find_target(artifact.target).fingerprint], build)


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
