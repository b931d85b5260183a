"""The hops with which every collective across hosts opens, whatever its operation.

A host's ranks fold into its first, by a tree. Those exchange by recursive doubling, among a power
of two of them, into which the rest have folded too. Then the folds are undone.
"""

from itertools import accumulate
from typing import NamedTuple

from anycomm._algorithms.moving import doublings

RADIX = 8


class Hop(NamedTuple):
    """A rank sends the rows of some destinations, receives those of others, or does both.

    The ranges are of places in `Plan.destinations`.
    """

    peer: int
    local: bool
    """The peer is on this host, and is numbered among its ranks."""
    sent: range | None = None
    kept: range | None = None
    peer_is_first: bool = False
    replaces: bool = False
    """What arrives is complete, and is not joined to what this rank has."""


class Plan(NamedTuple):
    hops: list[Hop]
    sources: list[int]
    """The ranks, in the order in which their data is joined."""
    destinations: list[int]
    """The ranks, in an order in which each hop takes a run of them."""
    rounds: int


class _Fold(NamedTuple):
    """The peer, and the destinations that the lower of the two acts for."""

    peer: int
    local: bool
    places: range


def _tree(size: int, index: int, start: int) -> tuple[list[_Fold], _Fold | None]:
    """The children and the parent of a host's rank. The host's destinations begin at `start`."""
    children: list[_Fold] = []
    reach = 1

    def subtree(top: int) -> range:
        return range(start + top, start + min(top + reach, size))

    while reach < size:
        if index % (reach * RADIX):
            return children, _Fold(index - index % (reach * RADIX), True, subtree(index))
        tops = range(index + reach, min(index + reach * RADIX, size), reach)
        children += [_Fold(top, True, subtree(top)) for top in tops]
        reach *= RADIX
    return children, None


def plan(hosts: list[list[int]], rank: int) -> Plan:
    """`hosts` has each host's ranks."""
    rounds = len(hosts).bit_length() - 1
    extra = len(hosts) - (1 << rounds)
    teams = [hosts[2 * at : 2 * at + 2] for at in range(extra)] + [[h] for h in hosts[2 * extra :]]
    # A round pairs teams by one bit of their numbers, from the lowest. It halves the destinations
    # by that bit too, so they are sorted by their teams' bits in reverse.
    order = sorted(range(len(teams)), key=lambda team: f"{team:0{rounds}b}"[::-1])
    destinations = [each for team in order for host in teams[team] for each in host]
    starts = list(accumulate((sum(map(len, teams[team])) for team in order), initial=0))
    everyone = range(len(destinations))

    team, host = next((at, h) for at, each in enumerate(teams) for h in each if rank in h)
    children, parent = _tree(len(host), host.index(rank), destinations.index(host[0]))
    if parent is None and len(teams[team]) == 2:
        first, second = teams[team]
        start = destinations.index(second[0])
        places = range(start, start + len(second))
        if host is first:
            children.append(_Fold(second[0], False, places))
        else:
            parent = _Fold(first[0], False, places)

    hops = [Hop(child.peer, child.local, kept=everyone) for child in children]
    if parent is not None:
        hops.append(Hop(parent.peer, parent.local, sent=everyone))
        hops.append(Hop(parent.peer, parent.local, kept=parent.places, replaces=True))
    else:
        low, high = 0, len(teams)
        for bit in doublings(len(teams)):
            middle, upper = (low + high) // 2, bool(team & bit)
            halves = range(starts[low], starts[middle]), range(starts[middle], starts[high])
            peer = teams[team ^ bit][0][0]
            hops.append(Hop(peer, False, halves[not upper], halves[upper], peer_is_first=upper))
            low, high = (middle, high) if upper else (low, middle)
    hops += [Hop(child.peer, child.local, sent=child.places) for child in reversed(children)]
    return Plan(hops, [each for host in hosts for each in host], destinations, rounds)
