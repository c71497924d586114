"""Writing a file whole or not at all."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from kpad.errors import Error


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only if the block ends without an exception."""
    try:
        if path.exists() and not path.is_file():
            # A device or a pipe must not be replaced.
            with path.open("wb") as file:
                yield file
        else:
            yield from _replace(Path(os.path.realpath(path)))
    except OSError as failure:
        raise Error(f"{path}: cannot write it: {failure.strerror or failure}") from None


def check_writable(path: Path) -> None:
    """Refuses a hopeless output path before long work starts."""
    if os.path.isdir(path):
        raise Error(f"{path}: cannot write it: it is a folder")
    if not os.path.isdir(path.parent):
        raise Error(f"{path}: cannot write it: there is no folder {path.parent}")


def _replace(path: Path) -> Iterator[BinaryIO]:
    partial = path.with_name(f".kpad-{os.urandom(8).hex()}.partial")
    try:
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
