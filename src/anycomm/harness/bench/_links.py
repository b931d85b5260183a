"""Reads the matrix of all pairs: lines the clocks up, and names what is slow or late."""

from collections.abc import Sequence

import numpy as np

from anycomm.harness.operations import Array
from anycomm.harness.statistics import ENOUGH

# A link is slow if even its quick samples take this much longer than a typical link's median.
_SLOW_FACTOR = 1.75
_SLOW_MARGIN_US = 10.0
_QUICK_PERCENTILE = 10
_LATE_MARGIN_US = 1000.0  # a sleeping rank can take this long to wake


def clock_offsets(apparent: Array, clocks: Sequence[str]) -> Array:
    """How far each rank's clock is ahead of the first's.

    `apparent[source, destination]` is a message's time by the two ends' clocks. Half a round trip
    would share a delay out between both directions, so only the quickest round trips that join all
    the ranks are taken to be symmetric. Ranks with equal `clocks` need no such guess.
    """
    shared = np.equal.outer(np.array(clocks), np.array(clocks))
    round_trip = np.where(shared, -np.inf, apparent + apparent.T)
    ahead = np.where(shared, 0, (apparent - apparent.T) / 2)
    offsets, joined = np.zeros(len(clocks)), np.arange(len(clocks)) == 0
    while not joined.all():
        edges = np.where(np.outer(joined, ~joined), round_trip, np.inf)
        known, new = np.unravel_index(edges.argmin(), edges.shape)
        offsets[new], joined[new] = offsets[known] + ahead[known, new], True
    return offsets


def slow_links(times: Array, hosts: Sequence[str]) -> tuple[list[tuple[int, int]], list[int]]:
    """The slow links and the slow ranks, from `times[sample, source, destination]` in µs."""
    if len(times) < ENOUGH:
        return [], []
    size = len(hosts)
    others = ~np.eye(size, dtype=bool)
    local = np.equal.outer(np.array(hosts), np.array(hosts))
    medians, quick = np.percentile(times, [50, _QUICK_PERCENTILE], axis=0)
    slow = np.zeros_like(others)
    for kind in (others & local, ~local):  # a network is not slow for being a network
        if kind.any():
            # Below the middle, for one bad rank in three owns two thirds of the links.
            typical = np.sort(medians[kind])[(kind.sum() - 1) // 3]
            slow |= kind & (quick > max(typical * _SLOW_FACTOR, typical + _SLOW_MARGIN_US))
    sending, receiving = (slow.sum(axis) == size - 1 for axis in (1, 0))
    if size < 3:  # a rank's one link can't be told from the rank
        sending = receiving = np.zeros(size, bool)
    slow &= ~sending[:, None] & ~receiving[None, :]
    links = [(int(source), int(destination)) for source, destination in np.argwhere(slow)]
    return links, np.flatnonzero(sending | receiving).tolist()


def late_ranks(arrivals: Array) -> tuple[list[float], list[int]]:
    """Each rank's usual lateness, and those that are nearly always late, from `[meeting, rank]`."""
    behind = arrivals - arrivals.min(axis=1, keepdims=True)
    usual, least = np.percentile(behind, [50, _QUICK_PERCENTILE], axis=0)
    typical = np.sort(usual)[(len(usual) - 1) // 2]
    late = least > typical * _SLOW_FACTOR + _LATE_MARGIN_US
    return usual.round(3).tolist(), np.flatnonzero(late).tolist()
