"""Guesses a reply's next tokens, so that one pass over the weights can confirm several."""

from collections import Counter, defaultdict

from kpad.llm.runner import FEW_TOKENS

MOST_GUESSES = FEW_TOKENS - 1  # They are read with the token before them.
# A guess adds well under this share to a step's time, so one that is this likely pays.
_LEAST_CHANCE = 0.45
_LONGEST_MATCH = 32
_PLACES_TRIED = 16


class Repeats:
    """Guesses that a text goes on as it did where its last tokens came before.

    Each token shows whether such a guess would have been right, even if none was made. So the
    chance of one is known for each length of match, and a text that repeats little costs nothing.
    """

    def __init__(self) -> None:
        self._followers: dict[tuple[int, int], list[int]] = defaultdict(list)  # places, by pair
        self._indexed = 2
        self._source = self._match = self._seen = 0  # for the token after the `_seen` first
        self._trials, self._hits = Counter[int](), Counter[int]()

    def guess(self, tokens: list[int], most: int) -> list[int]:
        self._follow(tokens)
        guesses, chance = list[int](), 1.0
        while self._match and len(guesses) < most:
            chance *= self._chance(self._match + len(guesses))
            if chance < _LEAST_CHANCE:
                break
            place = self._source + len(guesses)
            guesses.append(tokens[place] if place < len(tokens) else guesses[place - len(tokens)])
        return guesses

    def _chance(self, match: int) -> float:
        kind, prior = _kind_of(match), (match - 1) / (match + 2)
        return (self._hits[kind] + 3 * prior) / (self._trials[kind] + 3)

    def _follow(self, tokens: list[int]) -> None:
        for token in tokens[self._seen :]:
            if not self._match:
                break
            is_hit = token == tokens[self._source]
            self._trials[_kind_of(self._match)] += 1
            self._hits[_kind_of(self._match)] += is_hit
            self._source, self._match = self._source + 1, self._match + 1 if is_hit else 0
        self._seen = len(tokens)
        for place in range(self._indexed, len(tokens)):
            self._followers[tokens[place - 2], tokens[place - 1]].append(place)
        self._indexed = max(len(tokens), 2)
        if len(tokens) > 2 and self._match < _LONGEST_MATCH:
            places = self._followers.get((tokens[-2], tokens[-1]), [])[-_PLACES_TRIED:]
            matches = [(_match_before(tokens, place), place) for place in places]
            self._match, self._source = max([(self._match, self._source), *matches])


def _kind_of(match: int) -> int:
    """Long matches are rare, so those of about one length share their record."""
    return match if match < 8 else min(match - match % 8, _LONGEST_MATCH)


def _match_before(tokens: list[int], place: int) -> int:
    """How many of the last tokens are also those before a place."""
    most = min(place, _LONGEST_MATCH)
    return next((n for n in range(most) if tokens[place - 1 - n] != tokens[-1 - n]), most)
