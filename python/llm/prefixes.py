"""Keeps the KV caches of replies that have ended, for prompts that begin as they did."""

from collections.abc import Sequence
from weakref import WeakSet

from kpad.llm.decoder import Decoder
from kpad.llm.runner import FEW_TOKENS, Runner

_MOST_KEPT = 64  # each is compared with every prompt
_EXPENDABLE = 16  # a cache is taken over, with no copy, if that overwrites at most so many tokens
_FIRST_ROOM = 1024  # tokens of reply that a new cache has room for; it doubles when full
_NEXT_TURN = 256  # spare rows, so that the next prompt need not wait for its cache to grow


class Prefixes:
    """The caches take at most `limit` bytes. Those used longest ago go first."""

    def __init__(self, runner: Runner, limit: int) -> None:
        self._runner, self._limit = runner, limit
        self._most_rows = runner.layout.capacity_within(limit)
        self._kept: list[Decoder] = []
        self._conversations = WeakSet[Decoder]()  # those that a later prompt has taken over

    @property
    def size(self) -> int:
        return sum(self._runner.layout.size(each.room) for each in self._kept)

    def take(self, prompt: list[int], reply: int, busy: Sequence[Decoder] = ()) -> Decoder:
        """A decoder that has read all it can of a prompt but its last tokens.

        More than a few are left, and a few are never reused, since they may be a whole prompt's.
        So each token of a prompt is read by the form of attention that would read it afresh.

        `reply` is the most tokens that will follow. The `busy` decoders are only copied from.
        """
        capacity, wanted = len(prompt) + min(reply, _FIRST_ROOM), prompt[: -FEW_TOKENS - 1]
        sources = [each for each in (*self._kept, *busy) if self._limit and each.suits(len(prompt))]
        lengths = {each: each.shared_length(wanted) for each in sources}
        if (length := max(lengths.values(), default=0)) <= FEW_TOKENS:
            return Decoder(self._runner, capacity)
        best = min((each for each in sources if lengths[each] == length), key=lambda d: d.length)
        if best in self._kept and best.length - length <= min(_EXPENDABLE, length):
            self._kept.remove(best)
            self._conversations.add(best)
            best.truncate(length)
            return best
        if best in self._kept and 2 * length >= best.length:
            self._kept.remove(best)
            self._kept.append(best)
        return best.branch(length, capacity)

    def keep(self, decoder: Decoder) -> None:
        """Of a sequence that is over the limit by itself, the start is kept."""
        decoder.truncate(self._most_rows)
        if not decoder.length:
            return
        self._kept = [each for each in self._kept if not _covers(decoder, each)]
        free = self._runner.layout.capacity_within(self._limit - self.size)
        most = max(free, decoder.length)  # spare rows never push another cache out
        wanted = min(decoder.length + _NEXT_TURN, most)
        if decoder.is_shared or decoder.room > self._most_rows:
            decoder.rehouse(wanted)
        elif decoder.room < wanted and decoder in self._conversations:
            decoder.rehouse(min(2 * wanted, most))
        self._kept.append(decoder)
        while len(self._kept) > _MOST_KEPT or self.size > self._limit:
            del self._kept[0]


def _covers(decoder: Decoder, other: Decoder) -> bool:
    return decoder.suits(other.whole) and other.tokens == decoder.tokens[: other.length]
