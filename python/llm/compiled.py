"""A language model's artifact with its tokenizer: from a checkpoint, or from a saved file.

A saved model is an ordinary artifact, whose metadata holds the checkpoint's text files.
"""

import json
import os
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from kpad.artifacts import load_artifact
from kpad.base.errors import Error, ModelError
from kpad.base.gguf_magic import is_gguf
from kpad.base.progress import Progress
from kpad.base.signature import Metadata
from kpad.llm.chat import find_template
from kpad.llm.checkpoint import Checkpoint
from kpad.llm.config import read_config
from kpad.llm.rounding.passages import sample_passages
from kpad.llm.settings import Settings, read_text
from kpad.llm.tokenizer import Tokenizer
from kpad.options import Options, Precision
from kpad.runtime.artifact import Artifact, is_artifact, write_artifact
from kpad.runtime.cache import cached, stamp
from kpad.runtime.program import Program
from kpad.targets import Target

_KEY = "kpad.language_model"
_VERSION = 1  # of what is stored under the key, and of the inputs of `graph.py`


class Compiled:
    """The files are read before the artifact is made, so that a bad one fails at once."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        precision: Precision,
        artifact: Callable[["Compiled"], Artifact],
    ) -> None:
        self.name, self.precision = checkpoint.name, precision
        settings = Settings.read(checkpoint.file("config.json"))
        self.config = read_config(settings)
        self.tokenizer = tokenizer = Tokenizer(checkpoint)
        self.template = find_template(checkpoint, tokenizer)
        self.stop_tokens = {
            *_end_tokens(settings),
            *_end_tokens(checkpoint.settings("generation_config.json")),
            *tokenizer.special_ids([tokenizer.roles.get("eos_token", "")]),
        }
        sought = checkpoint.sought
        self._files = {name: read_text(path).encode() for name, path in sought.items() if path}
        self._doubts = {name: checkpoint.doubt(name) for name in sought if not sought[name]}
        self.artifact = artifact(self)

    def save(self, path: Path) -> None:
        stored = {
            "version": _VERSION,
            "precision": self.precision,
            "files": {name: data.decode() for name, data in self._files.items()},
            "doubts": self._doubts,
        }
        metadata = Metadata(custom_metadata_map={_KEY: json.dumps(stored)})
        programs = [self.artifact.variant(target).program() for target in self.artifact.targets]
        described = [
            replace(p, signature=replace(p.signature, metadata=metadata)) for p in programs
        ]
        write_artifact(described, path, self.artifact.iree_version)


def is_saved(model: str | os.PathLike[str]) -> bool:
    return not os.path.isdir(model) and is_artifact(Path(model))


def compile_model(
    model: str | os.PathLike[str],
    targets: Sequence[Target],
    precision: Precision,
    progress: Progress,
    calibrate: Path | bool = True,
) -> Compiled:
    """Compiles a checkpoint for each target, or finds the result in the cache.

    `calibrate` says whether int4 is rounded on sample text, or names a file of more such text.
    """
    variants = [Options(target, precision=precision) for target in targets]
    file = calibrate if isinstance(calibrate, Path) else None
    if file and precision != "int4":
        raise Error(f"{model}: a language model is calibrated at int4, not at {precision}")
    checkpoint = _open_checkpoint(model)

    def artifact(compiled: Compiled) -> Artifact:
        config, passages = compiled.config, []
        if precision == "int4" and calibrate:
            passages = sample_passages(config, compiled.tokenizer, compiled.template, file)
        stamps = [stamp(path) for path in checkpoint.sources()]

        def build() -> list[Program]:
            tensors = checkpoint.tensors(config)
            if file and tensors.is_quantized:
                raise Error(f"{model}: it is quantized already, so it cannot be calibrated")
            progress("loading the compiler")
            from kpad.llm.compiler import compile_checkpoint

            return compile_checkpoint(config, tensors, variants, passages, progress)

        return cached(["llm", stamps, [options.identity for options in variants], passages], build)

    return Compiled(checkpoint, precision, artifact)


def _open_checkpoint(model: str | os.PathLike[str]) -> Checkpoint:
    if not is_gguf(Path(model)):
        return Checkpoint(model)
    try:
        from kpad.llm.gguf.checkpoint import GgufCheckpoint  # slow to import
    except ModuleNotFoundError as missing:
        if missing.name != "gguf":
            raise
        raise Error("GGUF files need the package gguf: pip install 'kpad[llm]'") from None
    return GgufCheckpoint(Path(model))


def open_saved(path: Path, target: str | None, progress: Progress) -> Compiled:
    artifact = load_artifact(path, progress, target)
    text = artifact.signature.metadata.custom_metadata_map.get(_KEY)
    if text is None:
        advice = "`kpad compile CHECKPOINT` writes one that is"
        raise ModelError(f"{path}: this artifact is not a saved language model; {advice}")
    with tempfile.TemporaryDirectory() as folder:
        try:
            stored = json.loads(text)
            if stored["version"] > _VERSION:
                raise ModelError(f"{path}: a later kpad saved it; upgrade, or compile it again")
            checkpoint, precision = _Unpacked(path, Path(folder), stored), stored["precision"]
        except (LookupError, TypeError, ValueError, AttributeError) as failure:
            raise ModelError(f"{path}: its {_KEY} is malformed ({failure!r})") from None
        except OSError as failure:
            raise Error(f"{path}: cannot unpack its tokenizer: {failure.strerror}") from None
        return Compiled(checkpoint, precision, lambda compiled: artifact)


class _Unpacked(Checkpoint):
    """The files of a saved model, in a folder that lasts while it loads."""

    def __init__(self, path: Path, folder: Path, stored: dict[str, Any]) -> None:
        super().__init__(folder)
        self.name, self._doubts = str(path), dict(stored["doubts"])
        self._paths = {name: folder / Path(name).name for name in stored["files"]}
        for name, file in self._paths.items():
            file.write_bytes(stored["files"][name].encode())

    def _find(self, name: str) -> Path | None:
        return self._paths.get(name)

    def doubt(self, name: str) -> str | None:
        return self._doubts.get(name)


def _end_tokens(settings: Settings) -> list[int]:
    given = settings.get("eos_token_id", [])
    tokens = given if isinstance(given, list) else [given]
    if not all(isinstance(token, int) for token in tokens):
        raise settings.refuse("eos_token_id", "it must be a token id or a list of them")
    return tokens
