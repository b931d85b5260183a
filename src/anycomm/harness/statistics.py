"""Medians and ratios of timings, with intervals that assume nothing about their distribution."""

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

CONFIDENCE = 0.95
MIN_OBSERVATIONS = 6
"""The fewest observations whose range holds their median with that confidence."""
RESOLUTION = 0.02
"""The smallest real difference. Buffer placement alone changes a time by about this much."""

Interval = tuple[float, float]


class Ratio(NamedTuple):
    value: float
    interval: Interval | None
    """None if there were too few observations to tell."""

    @property
    def tie(self) -> bool:
        """Whether the two sides can't be told apart."""
        if self.interval is None:
            return True
        low, high = self.interval
        return low <= 1 + RESOLUTION and high >= 1 / (1 + RESOLUTION)


def percentile(values: Sequence[float], percent: float) -> float:
    if len(values) == 0:
        raise ValueError("a percentile needs at least one value")
    return float(np.percentile(values, percent))


def median(values: Sequence[float]) -> float:
    return percentile(values, 50)


def geometric_mean(values: Sequence[float]) -> float:
    return float(np.exp(np.mean(np.log(values))))


@cache
def _trimmed(count: int) -> int:
    """How many of `count` sorted values lie below the interval: the sign test, inverted."""
    tail = 0.0
    for below in range(count):
        ways = math.lgamma(count + 1) - math.lgamma(below + 1) - math.lgamma(count - below + 1)
        tail += math.exp(ways - count * math.log(2))
        if tail > (1 - CONFIDENCE) / 2:
            return below - 1
    raise AssertionError("the probabilities sum to one")


def median_interval(values: Sequence[float]) -> Interval | None:
    """The 95% interval of the median of independent values; None if they are too few."""
    if len(values) < MIN_OBSERVATIONS:
        return None
    ordered, trimmed = sorted(values), _trimmed(len(values))
    return float(ordered[trimmed]), float(ordered[-1 - trimmed])


def _divided(top: float, bottom: float) -> float:
    # A clock too coarse for a call reads zero.
    return top / bottom if bottom else math.inf if top else 1.0


def paired_ratio(top: Sequence[float], bottom: Sequence[float]) -> Ratio:
    """`top / bottom` for times taken side by side, round by round, so that drift cancels."""
    if len(top) != len(bottom):
        raise ValueError(f"paired series must be as long; got {len(top)} and {len(bottom)} values")
    ratios = sorted(_divided(a, b) for a, b in zip(top, bottom, strict=True))
    if not ratios:
        raise ValueError("a ratio needs at least one pair")
    middle = (ratios[len(ratios) // 2] + ratios[(len(ratios) - 1) // 2]) / 2
    return Ratio(middle, median_interval(ratios))


def unpaired_ratio(top: Sequence[float], bottom: Sequence[float]) -> Ratio:
    """`top / bottom` for separate runs: a tie if the intervals of their medians overlap."""
    value = _divided(median(top), median(bottom))
    above, below = median_interval(top), median_interval(bottom)
    if above is None or below is None:
        return Ratio(value, None)
    return Ratio(value, (_divided(above[0], below[1]), _divided(above[1], below[0])))
