"""Analyses the times between all pairs of ranks: clock offsets, slow links and late ranks."""

from collections.abc import Sequence

import numpy as np

from anycomm.harness.operations import Array
from anycomm.harness.slowness import SLOW_FACTOR, WAKING_US, slow_above, typical
from anycomm.harness.statistics import MIN_OBSERVATIONS

_SLOW_MARGIN_US = 10.0
_QUICK_PERCENTILE = 10


def clock_offsets(apparent: Array, clocks: Sequence[str]) -> Array:
    """How far each rank's clock is ahead of rank 0's.

    `apparent[source, destination]` is a message's arrival time on the receiver's clock minus its
    departure time on the sender's. Assuming that both directions take equally long would hide a
    one-way delay, so that is assumed only for the fastest round trips that connect all the ranks (a
    minimum spanning tree). Ranks with equal `clocks` share a clock, and have no offset.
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
    if len(times) < MIN_OBSERVATIONS:
        return [], []
    size = len(hosts)
    others = ~np.eye(size, dtype=bool)
    local = np.equal.outer(np.array(hosts), np.array(hosts))
    medians, quick = np.percentile(times, [50, _QUICK_PERCENTILE], axis=0)
    slow = np.zeros_like(others)
    # Compare links within a host, and links between hosts, separately.
    for kind in (others & local, ~local):
        if kind.any():
            slow |= kind & (quick > slow_above(typical(medians[kind]), _SLOW_MARGIN_US))
    sending, receiving = (slow.sum(axis) == size - 1 for axis in (1, 0))
    if size < 3:  # with one link, a slow link and a slow rank look the same
        sending = receiving = np.zeros(size, bool)
    slow &= ~sending[:, None] & ~receiving[None, :]
    links = [(int(source), int(destination)) for source, destination in np.argwhere(slow)]
    return links, np.flatnonzero(sending | receiving).tolist()


def late_ranks(arrivals: Array) -> tuple[list[float], list[int]]:
    """Each rank's median delay, and the ranks that are nearly always late.

    `arrivals[barrier, rank]` is when that rank was ready after that barrier, in µs.
    """
    behind = arrivals - arrivals.min(axis=1, keepdims=True)
    usual, least = np.percentile(behind, [50, _QUICK_PERCENTILE], axis=0)
    middle = np.sort(usual)[(len(usual) - 1) // 2]
    late = least > middle * SLOW_FACTOR + WAKING_US
    return usual.round(3).tolist(), np.flatnonzero(late).tolist()
