"""Decides from times that were taken in turns whether one code is faster than another."""

import math
import statistics
from collections.abc import Sequence

from kpad.tuning.contests import Outcome

_SIGMAS = 2.0  # equal codes pass for faster about once in 40 contests, before any margin
_NOISE = 0.005  # of one case's median


def speedups(default: Outcome, other: Outcome) -> list[float]:
    """For each case."""
    return [statistics.median(ratios) for ratios in _ratios(default, other)]


def standings(outcomes: Sequence[Outcome]) -> list[list[float]]:
    """Each one's speedups over the first; none for a failure.

    They go by the others' pace in each round, so the first one's luck changes no ranking.
    """
    if outcomes[0].failure:
        return [[] for _ in outcomes]
    default, *others = (outcome.seconds for outcome in outcomes if not outcome.failure)
    finishers = [seconds for seconds in others if len(seconds[0]) == len(default[0])] or [default]
    field = Outcome(
        [
            list(map(statistics.geometric_mean, zip(*case, strict=True)))
            for case in zip(*finishers, strict=True)
        ]
    )
    first = speedups(field, outcomes[0])
    return [
        [] if each.failure else [a / b for a, b in zip(speedups(field, each), first, strict=True)]
        for each in outcomes
    ]


def is_faster(default: Outcome, other: Outcome, margin: float) -> bool:
    """By `margin` overall, in clearly more than half of the rounds, and slower in no case."""
    if default.failure or other.failure or min(speedups(default, other)) < 1 - _NOISE:
        return False
    rounds = list(map(statistics.geometric_mean, zip(*_ratios(default, other), strict=True)))
    lead = sum(ratio > 1 for ratio in rounds) - sum(ratio <= 1 for ratio in rounds)
    return lead >= _SIGMAS * math.sqrt(len(rounds)) and statistics.median(rounds) >= 1 + margin


def _ratios(default: Outcome, other: Outcome) -> list[list[float]]:
    """A hopeless code has left after a few rounds."""
    cases = zip(default.seconds, other.seconds, strict=True)
    return [[before / after for before, after in zip(*case, strict=False)] for case in cases]
