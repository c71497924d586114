"""Text to tokens, and tokens back to text as they arrive."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import tokenizers

from kpad.errors import Error

_CONTEXT_TOKENS = 8  # enough to decide whether a continuation begins with a space


class Tokenizer:
    def __init__(self, path: Path) -> None:
        try:
            self._tokenizer = tokenizers.Tokenizer.from_file(str(path)).compile()
        except Exception as failure:  # the library raises the base class
            raise Error(f"{path}: not a valid tokenizer: {failure}") from None

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as failure:
            raise Error(f"the prompt is not valid Unicode at character {failure.start}") from None
        encoding = self._tokenizer.encode(
            text, add_special_tokens=add_special_tokens, padding=None, truncation=None
        )
        return list(encoding.ids)

    def special_ids(self, texts: Sequence[str]) -> set[int]:
        """Those of `texts` that are special tokens, which never appear in decoded text."""
        added = self._tokenizer.added_tokens
        return {n for n, token in added.items() if token.special and token.content in texts}

    def pieces(self, tokens: Iterable[int], context: Sequence[int] = ()) -> Iterator[str]:
        """The text that `tokens` add to `context`, in whole characters."""
        seen = list(context[-_CONTEXT_TOKENS:])
        stream = self._tokenizer.decode_stream(seen, skip_special_tokens=True)
        shown = len(self._decode(seen))
        for token in tokens:
            # Embedding tables are often padded past the tokenizer's vocabulary.
            if self._tokenizer.id_to_token(token) is not None:
                seen.append(token)
                if piece := stream.step(token):
                    shown += len(piece)
                    yield piece
        if unfinished := self._decode(seen)[shown:]:
            yield unfinished

    def _decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True))


class StopTexts:
    """Cuts streamed text before the first of some strings, holding back what may begin one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.found = False
        self._stops = stops

    def cut(self, pieces: Iterable[str]) -> Iterator[str]:
        held = ""
        for piece in pieces:
            held += piece
            if starts := [held.find(stop) for stop in self._stops if stop in held]:
                self.found, held = True, held[: min(starts)]
                break
            safe = next(n for n in range(len(held) + 1) if self._may_stop(held[n:]))
            if safe:
                yield held[:safe]
                held = held[safe:]
        if held:
            yield held

    def _may_stop(self, tail: str) -> bool:
        return not tail or any(stop.startswith(tail) for stop in self._stops)
