"""Feeds one token to each of several sequences in one call, which reads the weights once.

The sequences move into one cache, where each has a stretch of rows. A call writes its tokens' rows
after the last stretch, and they are then copied to their own. Attention skips the blocks of keys
that a token does not see, so a sequence pays little for the others.
"""

from collections.abc import Sequence

import numpy as np

from kpad.base.weights import Array
from kpad.llm.decoder import Decoder
from kpad.llm.kv_cache import KvCache
from kpad.llm.runner import MOST_TOGETHER

_BLOCK = 128  # keys that attention takes at a time; a sequence starts one, as it would alone
_LEAST_SPARE = 128  # rows that a sequence can grow by before it has to move


def step_together(decoders: Sequence[Decoder], tokens: Sequence[int]) -> Sequence[Array]:
    """The logits after each token. A decoder that is left out loses its place in their cache."""
    cache, runner = _gather(decoders), decoders[0].runner
    starts, stops = np.array([(each.start, each.start + each.length) for each in decoders]).T
    rotations = np.concatenate(
        [runner.rotations(d.length, d.length + 1, d.whole) for d in decoders]
    )
    first = int(stops.max()) + 1
    logits = runner.step(cache, first, tokens, rotations, (starts, stops), len(tokens))
    if not np.isfinite(logits[:, 0]).all():
        # A hidden value has a weight of zero, so one sequence's NaN would spread to the others.
        return [each.feed([token]) for each, token in zip(decoders, tokens, strict=True)]
    cache.move(first, stops)
    for each, token in zip(decoders, tokens, strict=True):
        each.tokens.append(token)
    return list(logits)


def _gather(decoders: Sequence[Decoder]) -> KvCache:
    """Gives each decoder room for one more token in one cache."""
    shared = (each.cache for each in decoders if each.is_shared)
    cache = next(shared, None) or decoders[0].runner.empty_cache()
    for each in decoders:
        if each.cache is cache and each.length < each.room:
            continue
        others = [other for other in decoders if other.cache is cache and other is not each]
        start = _first_gap(others, _room_for(each))
        if start + _room_for(each) + MOST_TOGETHER > cache.capacity:
            _pack(decoders, cache)
            break
        rows, tokens, room = each.rows, each.tokens, _room_for(each)
        each.tokens = []  # in case the move is interrupted
        cache.write(start, rows)
        _settle(each, cache, start, room, tokens)
    return cache


def _first_gap(decoders: Sequence[Decoder], room: int) -> int:
    start = 0
    for each in sorted(decoders, key=lambda each: each.start):
        if each.start - start >= room:
            break
        start = each.start + each.room
    return start


def _pack(decoders: Sequence[Decoder], cache: KvCache) -> None:
    """Puts the sequences side by side in new memory, with half as much again for later ones."""
    rooms = list(map(_room_for, decoders))
    *starts, end = np.cumsum([0, *rooms]).tolist()
    contents = {start: each.rows for start, each in zip(starts, decoders, strict=True)}
    sequences = [each.tokens for each in decoders]
    for each in decoders:
        each.tokens = []  # in case the move is interrupted
    cache.rebuild(end + end // 2 + MOST_TOGETHER, contents)
    for each, start, room, tokens in zip(decoders, starts, rooms, sequences, strict=True):
        _settle(each, cache, start, room, tokens)


def _settle(decoder: Decoder, cache: KvCache, start: int, room: int, tokens: list[int]) -> None:
    decoder.is_shared, decoder.cache, decoder.start, decoder.room = True, cache, start, room
    decoder.tokens = tokens


def _room_for(decoder: Decoder) -> int:
    rows = decoder.length + max(_LEAST_SPARE, decoder.length // 4)
    return rows + -rows % _BLOCK
