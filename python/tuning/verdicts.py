"""Decides from times that were taken in turns whether one code is faster than another."""

import math
import statistics

from kpad.tuning.contests import Outcome

_SIGMAS = 2.0  # equal codes pass for faster about once in 40 contests, before any margin
_NOISE = 0.005  # of one case's median


def speedups(default: Outcome, other: Outcome) -> list[float]:
    """For each case."""
    return [statistics.median(ratios) for ratios in _ratios(default, other)]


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
