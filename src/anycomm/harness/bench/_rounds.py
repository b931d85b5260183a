"""Times several probes in interleaved rounds, so that drift in speed affects all equally."""

import itertools
import math
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from anycomm.harness.bench import _timing
from anycomm.harness.bench._timing import Probe, sample
from anycomm.harness.results import Timing
from anycomm.harness.statistics import median, median_interval, percentile

_MAX_SAMPLES = 1000
_MAX_WARMUPS = 50


class Effort(NamedTuple):
    seconds: float
    """The time to spend on each probe, if `iters` is None."""
    rounds: int
    iters: int | None = None
    warmup: int | None = None

    def counts(self, seconds_a_call: float) -> list[int]:
        """The samples to take in each round."""
        if self.iters is None:
            fit = min(self.seconds / seconds_a_call, _MAX_SAMPLES)
            return [max(1, int(fit / self.rounds))] * self.rounds
        rounds = min(self.rounds, self.iters)
        return [len(range(first, self.iters, rounds)) for first in range(rounds)]


def summary(rounds: Sequence[Sequence[float]], rank_us: list[float] | None = None) -> Timing:
    """The statistics of the slowest rank's samples, which are given round by round."""
    samples = [round(float(value), 4) for value in itertools.chain(*rounds)]
    timing = Timing(
        time_us=median(samples),
        p95_us=round(percentile(samples, 95), 4),
        p99_us=round(percentile(samples, 99), 4),
        rank_us=rank_us,
        rounds_us=[round(median(values), 4) for values in rounds],
        samples_us=samples,
    )
    if interval := median_interval(timing.observations):
        timing.ci_us = min(interval[0], median(samples)), max(interval[1], median(samples))
    return timing


def seconds_a_call(control: Any, probe: Probe, count: int) -> float:
    """Make `count` calls, and agree on the wall time of one, its untimed part included."""
    control.barrier()
    start = time.perf_counter()
    sample(probe, count)
    taken = np.array([max(time.perf_counter() - start, 1e-9) / count])
    return float(control.all_reduce(taken, "max")[0])


def warm_up(control: Any, probe: Probe, effort: Effort) -> float:
    """Warm up, and return the seconds that a call takes; infinity if no call was made."""
    if effort.warmup == 0 and effort.iters is not None:
        return math.inf
    first = seconds_a_call(control, probe, 1)
    if effort.warmup is None:
        # At least one more, for the first call may have had a connection to make.
        more = max(1, min(int(effort.seconds / 5 / first), _MAX_WARMUPS))
    else:
        more = effort.warmup - 1
    return min(first, seconds_a_call(control, probe, more)) if more > 0 else first


def interleave(control: Any, probes: Sequence[Probe], effort: Effort) -> list[Timing]:
    """Time the probes in turn, round by round. Every rank of `control` gets the same timings."""
    plans = [effort.counts(warm_up(control, probe, effort)) for probe in probes]
    cost = _timing.loop_overhead()
    taken: list[list[float]] = [[] for _ in probes]
    for turn, counts in enumerate(zip(*plans, strict=True)):
        for place in range(len(probes)):
            index = (place + turn) % len(probes)  # no series always goes first
            # The other probes have evicted this one's data from the caches, so discard the first
            # call, unless the round has only one or the user set the warm-up.
            discarded = int(effort.warmup is None and counts[index] > 1)
            control.barrier()
            taken[index] += sample(probes[index], discarded + counts[index], cost)[discarded:]
    return [_gathered(control, mine, plan) for mine, plan in zip(taken, plans, strict=True)]


def _gathered(control: Any, mine: list[float], counts: list[int]) -> Timing:
    slowest = control.all_reduce(np.array(mine), "max")
    own = control.all_gather(np.array(round(median(mine), 4))).tolist()
    rounds = [part.tolist() for part in np.split(slowest, np.cumsum(counts)[:-1])]
    return summary(rounds, own if all(own) else None)
