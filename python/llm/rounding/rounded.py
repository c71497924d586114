"""A checkpoint's tensors, with the layers' matrices as records of 4 bits."""

import tempfile
import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from kpad.base.errors import Error, ModelError
from kpad.base.progress import Progress, start_stage
from kpad.base.weights import Array
from kpad.encodings.formats import INT4, Rotated
from kpad.encodings.formats.rotated import rotated_for
from kpad.llm.description import Config
from kpad.llm.rounding.feedback import round_matrix
from kpad.llm.rounding.forward import Forward
from kpad.llm.rounding.workers import Workers, start_workers
from kpad.llm.tensors import StoredRecords, Tensors
from kpad.runtime.devices import thread_count

_LARGEST = 1e30  # of a weight, so that no sum of them overflows


def round_to_int4(
    config: Config, tensors: Tensors, passages: Sequence[Sequence[int]], progress: Progress
) -> Tensors:
    """Each matrix meets the activations that the rounded ones before it give."""
    advance = start_stage(progress, "rounding the weights on sample text", (0, 1))
    rounded = _Rounded(tensors)
    with start_workers(thread_count(None)) as workers, np.errstate(all="ignore"):

        def visit(matrices: dict[str, Array], rows: Array) -> Array:
            return rounded.add(matrices, rows, workers)

        layers = Forward(config, tensors, passages, workers, visit).layers()
        for done, _ in enumerate(layers, 1):
            advance(done / config.layers)
    return rounded


class _Rounded(Tensors):
    """The records wait in a temporary file, so that memory does not grow with the layers."""

    def __init__(self, source: Tensors) -> None:
        self._source, self._formats = source, dict[str, Rotated]()
        self._places = defaultdict[str, list[tuple[int, int]]](list)  # offsets and sizes
        with _temporary_space():
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def add(self, matrices: dict[str, Array], rows: Array, workers: Workers) -> Array:
        """A `Visit`. A matrix whose k is not whole records is left to the compiler's rounding."""
        stacked = np.concatenate([*matrices.values()], dtype=np.float32)
        stored = rotated_for(INT4, rows.shape[1])
        if stored is None or rows.shape[1] % stored.k_unit:
            return stacked
        ends = np.cumsum([len(matrix) for matrix in matrices.values()])[:-1]
        for key, part in zip(matrices, np.split(stacked, ends), strict=True):
            if not -_LARGEST < part.min() <= part.max() < _LARGEST:
                raise ModelError(
                    f"{key}: a weight is NaN, infinite or huge, and cannot be quantized"
                )
        records = round_matrix(stacked, rows, stored, workers)
        for key, part in zip(matrices, np.split(records, ends), strict=True):
            self._formats[key] = stored
            self._places[key].append((self._file.tell(), part.nbytes))
            with _temporary_space():
                part.tofile(self._file)
        return stored.decode(records)

    def __contains__(self, key: str) -> bool:
        return key in self._source

    def check(self, key: str, shape: tuple[int, ...]) -> None:
        self._source.check(key, shape)

    def dtype(self, key: str) -> np.dtype[Any]:
        return self._source.dtype(key)

    def read(self, key: str) -> Array:
        return self._source.read(key)

    def records(self, key: str) -> StoredRecords | None:
        if key not in self._places:
            return None

        def load() -> Array:
            parts = [np.memmap(self._file, np.uint8, "r", *place) for place in self._places[key]]
            return np.concatenate(parts)

        stored = self._formats[key]
        return StoredRecords(stored.name, stored.k_unit, stored.record.itemsize, load)


@contextmanager
def _temporary_space() -> Iterator[None]:
    try:
        yield
    except OSError as failure:
        cause = failure.strerror or failure
        raise Error(f"cannot write the rounded weights to the temporary folder: {cause}") from None
