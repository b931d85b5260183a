"""A line of the report: a figure, its goal and the verdict."""

import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from _targets.jobs import Comparison
from anycomm.harness.statistics import Ratio, geometric_mean

_TESTS = {">=": operator.ge, ">": operator.gt, "<=": operator.le, "<": operator.lt}

Goal = tuple[str, float]


class Line(NamedTuple):
    what: str
    figure: Ratio
    unit: str
    goal: Goal | None = None
    comparison: Comparison | None = None
    partial: bool = False
    """Some of what the goal covers was left out."""
    detail: bool = False
    """It is printed only if it misses its goal, or on request."""
    headline: bool = False
    """The closing table repeats it."""
    tie_meets: bool = False
    """It misses its goal only if its whole interval does."""

    def meets(self, value: float) -> bool:
        return self.goal is None or bool(_TESTS[self.goal[0]](value, self.goal[1]))

    @property
    def met(self) -> bool:
        ends = (self.figure.interval or ()) if self.tie_meets else ()
        return any(map(self.meets, (self.figure.value, *ends)))

    @property
    def verdict(self) -> str:
        if self.goal is None:
            return ""
        close = any(self.meets(end) != self.met for end in self.figure.interval or ())
        notes = ", within noise" * close + ", partial" * self.partial
        return ("met" if self.met else "MISSED") + notes


def mean_line(pairs: Sequence[Comparison], goal: Goal | None) -> Line:
    """The geometric mean of the speed-ups, with an interval from resampling each one's rounds."""
    random = np.random.default_rng(0)
    ratios = [np.array(pair.theirs) / pair.ours for pair in pairs]
    medians = [np.median(random.choice(r, (2000, len(r))), axis=1) for r in ratios]
    low, high = np.percentile(np.exp(np.log(medians).mean(axis=0)), [2.5, 97.5])
    mean = Ratio(geometric_mean([float(np.median(r)) for r in ratios]), (low, high))
    return Line(f"geometric mean of {len(pairs)}", mean, "x as fast", goal)


def worst_line(lines: Sequence[Line]) -> Line:
    """A headline that stands for lines with one goal."""
    sign = -1 if lines[0].goal and lines[0].goal[0].startswith("<") else 1
    worst = min(lines, key=lambda line: (line.met, sign * line.figure.value))
    missed = sum(not line.met for line in lines)
    what = f"worst: {worst.what} ({missed} of {len(lines)} missed)"
    return worst._replace(what=what, detail=False, headline=True)
