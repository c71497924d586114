"""A checkpoint's files, in a folder or on the Hugging Face hub, and its tensors."""

import json
import os
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open

from kpad.errors import Error
from kpad.llm.settings import Settings
from kpad.runtime.arrays import dtype_named
from kpad.weights import Array

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_WHOLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_FLOATS = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}


class Checkpoint:
    def __init__(self, model: str | os.PathLike[str]) -> None:
        self.name = os.fspath(model)
        self._is_folder = os.path.isdir(self.name)
        if not self._is_folder and (
            os.path.exists(self.name) or not isinstance(model, str) or not _HUB_ID.fullmatch(model)
        ):
            raise Error(f"{self.name}: it is neither a folder nor a hub id such as owner/name")

    def find(self, name: str) -> Path | None:
        if not self._is_folder:
            return _download(self.name, name)
        path = Path(self.name, name)
        return path if os.path.isfile(path) else None

    def file(self, name: str) -> Path:
        if path := self.find(name):
            return path
        raise Error(f"{self.name}: it has no {name}")

    def weight_files(self) -> list[Path]:
        if whole := self.find(_WHOLE):
            return [whole]
        if not (path := self.find(_INDEX)):
            raise Error(f"{self.name}: it has neither {_WHOLE} nor {_INDEX}")
        shards = Settings.read(path).section("weight_map")
        for tensor, shard in shards.values.items():
            if not isinstance(shard, str) or not re.fullmatch(r"\w[\w .+-]*", shard):
                raise shards.refuse(tensor, "it must name a file beside the index")
        return [self.file(shard) for shard in sorted(set(shards.values.values()))]


def _download(repository: str, name: str) -> Path | None:
    from huggingface_hub import errors, hf_hub_download  # slow to import

    try:
        return Path(hf_hub_download(repository, name))
    except errors.LocalEntryNotFoundError:
        if name != "config.json":
            return None  # offline, a file that was never downloaded cannot be told from none
        cause = "the hub does not serve it or cannot be reached, and it was not downloaded before"
    except errors.EntryNotFoundError:
        return None
    except errors.GatedRepoError:
        cause = "it is gated on the hub; accept its licence there and run `hf auth login`"
    except errors.RepositoryNotFoundError:
        cause = "the hub has no such model, or it is private"
    except Exception as failure:  # the HTTP client's errors share no base with the hub's
        cause = f"downloading {name} failed: {str(failure).strip().partition(chr(10))[0]}"
    raise Error(f"{repository}: it is not a folder here, and {cause}")


class _Header(NamedTuple):
    path: Path
    dtype: str
    shape: tuple[int, ...]
    offset: int


class Tensors:
    """Reads the headers at once, and maps a tensor's data only when asked."""

    def __init__(self, name: str, files: list[Path]) -> None:
        self._name = name
        self._headers = {key: header for path in files for key, header in _headers(path).items()}

    def check(self, key: str, shape: tuple[int, ...]) -> None:
        if key not in self._headers:
            raise Error(f"{self._name}: it has no tensor {key}, which its config.json calls for")
        path, dtype, found, _ = self._headers[key]
        if dtype not in _FLOATS:
            raise Error(f"{path}: tensor {key} is {dtype}; kpad reads {', '.join(_FLOATS)}")
        if found != shape:
            raise Error(
                f"{path}: tensor {key} has shape {list(found)}, "
                f"but config.json calls for {list(shape)}"
            )

    def read(self, key: str) -> Array:
        """Mapped anew each time, so that the pages of earlier tensors do not stay resident."""
        path, dtype, shape, offset = self._headers[key]
        try:
            return np.asarray(np.memmap(path, dtype_named(_FLOATS[dtype]), "r", offset, shape))
        except (OSError, ValueError) as failure:
            raise Error(f"{path}: cannot map tensor {key}: {failure}") from None


def _headers(path: Path) -> dict[str, _Header]:
    """The library checks the file. It would copy each tensor, so the offsets are read here."""
    try:
        with safe_open(path, "numpy") as checked, path.open("rb") as file:
            entries = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            keys, start = checked.keys(), file.tell()
    except (SafetensorError, OSError) as failure:
        raise Error(f"{path}: not a whole safetensors file: {failure}") from None
    return {
        key: _Header(path, entry["dtype"], tuple(entry["shape"]), start + entry["data_offsets"][0])
        for key, entry in zip(keys, map(entries.get, keys), strict=True)
    }
