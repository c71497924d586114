"""One reply, produced as it is read."""

import time
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Literal

from kpad.llm.decoder import Decoder
from kpad.llm.sampling import Sampler
from kpad.llm.text import StopTexts


class Generation(Iterator[str]):
    """Pieces of text. The attributes describe what has been produced so far.

    `ending` becomes "stop" (a stop token or text), "max_tokens" or "context".
    The times cover the model and the sampling, not the caller's own work between pieces.
    """

    def __init__(
        self,
        decoder: Decoder,
        sampler: Sampler,
        prompt: Sequence[int],
        *,
        limit: int,
        ending_at_limit: Literal["max_tokens", "context"],
        stop_tokens: Collection[int],
        stop_texts: Sequence[str],
        to_text: Callable[[Iterator[int]], Iterator[str]],
    ) -> None:
        self.prompt_tokens = list(prompt)
        self.tokens: list[int] = []  # a final stop token included
        self.ending: Literal["stop", "max_tokens", "context"] | None = None
        self.prefill_seconds = 0.0  # up to the first token
        self.decode_seconds = 0.0  # for the others

        def tokens() -> Iterator[int]:
            while len(self.tokens) < limit:
                start = time.perf_counter()
                token = sampler(decoder.feed(self.tokens[-1:] or self.prompt_tokens))
                if self.tokens:
                    self.decode_seconds += time.perf_counter() - start
                else:
                    self.prefill_seconds = time.perf_counter() - start
                self.tokens.append(token)
                if token in stop_tokens:
                    return
                yield token

        def pieces() -> Iterator[str]:
            stops = StopTexts(stop_texts)
            yield from stops.cut(to_text(tokens()))
            stopped = stops.found or self.tokens[-1] in stop_tokens
            self.ending = "stop" if stopped else ending_at_limit

        self._pieces = pieces()

    def __next__(self) -> str:
        return next(self._pieces)
