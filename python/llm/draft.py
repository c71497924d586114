"""Guesses a reply's next tokens with a smaller model, for as long as that is likely to pay."""

import numpy as np

from kpad.llm.decoder import Decoder
from kpad.llm.description import Config
from kpad.llm.prefixes import Prefixes

_COST_OF_CHECKING = 0.1  # what a guess adds to the model's step, as a share of it
_BENEFIT_OF_DOUBT = 3  # so many right guesses are imagined at the start
_MEMORY = 0.995  # what each token leaves of the record, so that a draft is tried again at times


def cost_of_a_guess(model: Config, draft: Config) -> float:
    """In steps of the model. A step takes as long as reading its weights does."""
    return _weights_read(draft) / _weights_read(model) + _COST_OF_CHECKING


def _weights_read(c: Config) -> int:
    attention = sum(c.qkv_widths.values()) + c.heads * c.head_size
    mixtures = map(c.experts_in, range(c.layers))
    mlps = sum(each.chosen * each.width if each else c.mlp_width for each in mixtures)
    return c.width * (c.vocabulary + c.layers * attention + 3 * mlps)


class Draft:
    """A right guess saves a step, so one is made only if its chance is above its cost.

    The chance comes from the draft's own odds, and from how its guesses have fared in this reply.
    """

    def __init__(self, prefixes: Prefixes, vocabulary: int, cost: float) -> None:
        """Only the tokens below `vocabulary` are guessed."""
        self._prefixes, self._vocabulary, self._cost = prefixes, vocabulary, cost
        self._decoder: Decoder | None = None
        self._seen, self._unjudged = 0, list[tuple[int, float]]()  # each guess with its odds
        self._trials = self._hits = self._expected_hits = 0.0

    def guess(self, tokens: list[int], most: int) -> list[int]:
        self._judge(tokens)
        hits = self._hits + _BENEFIT_OF_DOUBT
        rate = hits / (self._trials + _BENEFIT_OF_DOUBT)
        trust = hits / (self._expected_hits + _BENEFIT_OF_DOUBT)
        if rate < self._cost:
            return []
        decoder = self._decoder = self._decoder or self._prefixes.take(tokens, len(tokens))
        decoder.truncate(decoder.shared_length(tokens[:-1]))
        decoder.aim_at(len(tokens))
        config, unread = decoder.runner.config, tokens[decoder.length :]
        if max(unread) >= config.vocabulary:
            return []
        guesses, chance, most = list[int](), 1.0, min(most, config.context - len(tokens))
        while chance * rate >= self._cost and len(guesses) < most:
            logits = decoder.feed(guesses[-1:] or unread)[: self._vocabulary]
            guesses.append(int(logits.argmax()))
            with np.errstate(invalid="ignore"):
                odds = float(np.nan_to_num(1 / np.exp(logits - logits[guesses[-1]]).sum()))
            self._unjudged.append((guesses[-1], odds))
            chance *= min(odds * trust, 1)
        return guesses

    def close(self) -> None:
        if self._decoder:
            self._prefixes.keep(self._decoder)
            self._decoder = None

    def _judge(self, tokens: list[int]) -> None:
        """Adds the last guesses to the record, up to the first wrong one."""
        kept = _MEMORY ** (len(tokens) - self._seen)
        self._trials *= kept
        self._hits *= kept
        self._expected_hits *= kept
        for (guess, odds), token in zip(self._unjudged, tokens[self._seen :], strict=False):
            self._trials += 1
            self._expected_hits += odds
            if guess != token:
                break
            self._hits += 1
        self._seen, self._unjudged = len(tokens), []
