"""Calls the compiled graph of `graph.py`."""

import threading
from collections.abc import Sequence

import numpy as np

from kpad.base.dtypes import dtype_named
from kpad.base.weights import Array
from kpad.llm.config import Config
from kpad.llm.kv_cache import CacheLayout, KvCache, aligned_zeros
from kpad.runtime.artifact import Artifact
from kpad.runtime.compatibility import check_host
from kpad.runtime.devices import get_device
from kpad.runtime.stateful import StatefulSession

# A call's temporaries grow with its tokens, so a long prompt goes in pieces of about this size.
_CHUNK_BYTES = 48 << 20
_CHUNK_TOKENS = range(128, 513)
MOST_TOGETHER = _CHUNK_TOKENS[0]  # tokens that any model takes in one call
FEW_TOKENS = 8  # Attention has a cheap form for a call of up to so many, which rounds otherwise.


class Runner:
    def __init__(self, artifact: Artifact, config: Config, threads: int) -> None:
        check_host(artifact)
        device, signature = get_device(artifact.driver, threads), artifact.signature
        results = [dtype_named(spec.dtype) for spec in signature.outputs]
        self._session = session = StatefulSession(
            device, artifact.module, signature.entry, artifact.weight_bytes, results
        )
        self.config, self.is_host, self.process = config, device.is_host, session.process
        self.layout = CacheLayout(config, dtype_named(signature.inputs[-1].dtype))
        fitting = _CHUNK_BYTES // (4 * (3 * config.mlp_width + 2 * config.width))
        self.chunk = min(max(fitting, _CHUNK_TOKENS[0]), _CHUNK_TOKENS[-1])
        self._lock = threading.Lock()
        self._table, self._table_length = config.rotations(np.arange(1), 1), 1
        self._tokens = session.bind(aligned_zeros((self.chunk,), np.int64))
        self._spans = session.bind(aligned_zeros((self.chunk, 2), np.int64))
        rotations = aligned_zeros((self.chunk, *config.rotation_shape), np.float32)
        self._rotations = session.bind(rotations)
        self._sized = session.bind(aligned_zeros((1,), np.int64))

    def empty_cache(self) -> KvCache:
        return KvCache(self._session, self.layout)

    def rotations(self, first: int, stop: int, length: int) -> Array:
        """For some positions in a sequence of `length` tokens."""
        config = self.config
        with self._lock:
            if stop > len(self._table):
                positions = np.arange(min(2 * stop, config.context))
                self._table, self._table_length = config.rotations(positions, length), length
            if config.rotates_alike(self._table_length, length):
                return self._table[first:stop]
        return config.rotations(np.arange(first, stop), length)

    def step(
        self,
        cache: KvCache,
        row: int,
        tokens: Sequence[int],
        rotations: Array,
        span: tuple[Array | int, Array],
        scored: int,
    ) -> Array:
        """The logits after each of the last `scored` tokens. Their rows are written from `row` on.

        `span` has, for each token, the first and the stop of the rows of its earlier tokens.
        """
        session, new, total = self._session, len(tokens), row + len(tokens)
        with self._lock:
            if total > len(self._sized.array):
                self._sized = session.bind(aligned_zeros((2 * total,), np.int64))
            self._tokens.array[:new] = tokens
            self._rotations.array[:new] = rotations
            self._spans.array[:new, 0], self._spans.array[:new, 1] = span
            views = [
                session.written(self._tokens, new),
                session.written(self._rotations, new),
                session.written(self._spans, new),
                self._sized.first(scored),
                self._sized.first(total),
                *[layer.view for layer in cache.layers.values()],
            ]
            return session.step(views, (new, scored, total))
