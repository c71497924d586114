"""`kpad compile`."""

import os
import re
from argparse import Namespace
from pathlib import Path

from kpad.base.errors import Error
from kpad.base.gguf_magic import is_gguf
from kpad.base.progress import Progress
from kpad.cli.common import (
    by_name,
    check_output,
    chosen_target,
    compile_model,
    open_artifact,
    progress_on_stderr,
)
from kpad.runtime.artifact import Artifact, is_artifact
from kpad.targets import find_target
from kpad.targets.catalog import find_targets

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_MODEL_SUFFIXES = (".onnx", ".tflite", ".mlir", ".mlirbc", ".kpad", ".pt2")
_NOT_FOR_CHECKPOINTS = ("shape", "tuning_log", "pipeline", "function", "parameters")


def main(arguments: Namespace) -> None:
    if arguments.name is not None and arguments.emit not in ("so", "c"):
        raise Error("--name is for --emit so and --emit c")
    if arguments.seed is not None and arguments.emit not in ("so", "c", "vmfb"):
        raise Error(
            "--seed is for --emit so, c and vmfb; an artifact takes its seed when it is run"
        )
    if arguments.calibrate and arguments.no_calibration:
        raise Error("--calibrate and --no-calibration exclude each other")
    with progress_on_stderr() as progress:
        write = _write_artifact if arguments.emit == "kpad" else _emit
        lines = (_write_checkpoint if _is_checkpoint(arguments.model) else write)(
            arguments, progress
        )
    print(*lines, sep="\n")


def _compiled(arguments: Namespace, progress: Progress) -> Artifact:
    return compile_model(arguments, progress, by_name("--shape", arguments.shape))


def _write_artifact(arguments: Namespace, progress: Progress) -> list[str]:
    output = arguments.output or Path(f"{arguments.model.stem}.kpad")
    check_output(output, arguments.model)
    artifact = _compiled(arguments, progress)
    artifact.save(output)
    return [_written(output, artifact.size, artifact)]


def _is_checkpoint(model: Path) -> bool:
    """Whether it is a language model's folder or GGUF file, or else like an id on the hub."""
    if is_gguf(model):
        return True
    if os.path.isdir(model):
        return os.path.exists(model / "config.json") and not os.path.exists(
            model / "saved_model.pb"
        )
    is_path = os.path.exists(model.parent) or model.suffix.lower() in _MODEL_SUFFIXES
    return not is_path and bool(_HUB_ID.fullmatch(str(model)))


def _write_checkpoint(arguments: Namespace, progress: Progress) -> list[str]:
    from kpad.llm import compiled as language

    model = arguments.model
    refused = [name for name in _NOT_FOR_CHECKPOINTS if getattr(arguments, name)]
    refused += [
        n for n, usual in (("emit", "kpad"), ("padding", "auto")) if vars(arguments)[n] != usual
    ]
    if refused:
        raise Error(f"{model}: --{refused[0].replace('_', '-')} is not for a language model")
    if len(arguments.calibrate) > 1:
        raise Error(f"{model}: a language model takes one file for --calibrate")
    name = Path(os.path.abspath(model)).name.removesuffix(".gguf")
    output = arguments.output or Path(f"{name}.kpad")
    check_output(output, model)
    targets = find_targets(arguments.target or "cpu", arguments.vscale)
    [calibrate] = arguments.calibrate or [not arguments.no_calibration]
    compiled = language.compile_model(str(model), targets, arguments.precision, progress, calibrate)
    compiled.save(output)
    return [_written(output, output.stat().st_size, compiled.artifact)]


def _written(output: Path, size: int, artifact: Artifact) -> str:
    return f"wrote {output} ({size / 1e6:.2f} MB) for {', '.join(artifact.targets)}"


def _emit(arguments: Namespace, progress: Progress) -> list[str]:
    from kpad.emit.files import check_request, usual_suffix, write_files

    kind, model, artifact = arguments.emit, arguments.model, None
    if len(set(arguments.target)) > 1:
        raise Error(f"--emit {kind} takes one --target; only a .kpad artifact holds several")
    if is_artifact(model):
        if arguments.shape:
            raise Error(f"{model}: it is compiled already, so --shape cannot change it")
        artifact = open_artifact(arguments, progress)
    target = artifact.program().described() if artifact else find_target(chosen_target(arguments))
    output = arguments.output or Path(f"{model.stem}{usual_suffix(kind, target)}")
    check_output(output, model)
    check_request(kind, target, output, arguments.name)
    artifact = artifact or _compiled(arguments, progress)
    progress(f"writing {output}")
    try:
        return write_files(artifact, kind, output, arguments.name, arguments.seed)
    except Error as failure:
        raise Error(f"{model}: {failure}") from None
