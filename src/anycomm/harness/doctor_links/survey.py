"""Chooses the pairs of hosts to test in each round, and judges their readings.

A host is judged by its best link, so it is slow only if it is slow with every partner. The links
between the other hosts are then judged among themselves. Every figure is the best of all tests.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from anycomm.harness.slowness import WAKING_US, slow_above, typical

_FEW_HOSTS = 16  # up to this many, all pairs take so few rounds that they are always tested
_SAMPLE_ROUNDS = 2  # with an odd number of hosts, one sits out of each round
_RETESTS = 3  # and twice as many of what is so little too slow that noise might explain it
_WITNESSES = 3  # the working hosts with which a host must fail, if there are that many
_HOPELESS_ROUNDS = 6  # if no pair has worked by then, the fault is common to all
_FOLLOW_UP_ROUNDS = 30
_MOST_STARVED = 0.95

Pair = tuple[int, int]
"""Two hosts' numbers, the lower first."""
Mask = NDArray[np.bool_]


class Reading(NamedTuple):
    """One test of a pair."""

    there: float
    """Nanoseconds a byte, from the first host to the second."""
    back: float
    round_trip_us: float


class Round(NamedTuple):
    pairs: list[Pair]
    """No host is in two of them."""
    again: bool
    """They were chosen by earlier readings, and deserve more samples."""


class Level(NamedTuple):
    """What is usual, among hosts or among links."""

    byte_ns: float
    round_trip_us: float

    def slow_transfer(self, byte_ns: Any) -> Any:
        return byte_ns > slow_above(self.byte_ns)

    def slow_round_trip(self, round_trip_us: Any) -> Any:
        return round_trip_us > slow_above(self.round_trip_us, WAKING_US)

    def slow(self, there: Any, back: Any, round_trip_us: Any) -> Any:
        transfer = self.slow_transfer(there) | self.slow_transfer(back)
        return transfer | self.slow_round_trip(round_trip_us)

    def retests(self, *figures: Any) -> Any:
        """How many it takes to confirm that these figures are slow."""
        beyond_doubt = Level(4 * self.byte_ns, 4 * self.round_trip_us).slow(*figures)
        return np.where(beyond_doubt, _RETESTS, 2 * _RETESTS)


class Evidence(NamedTuple):
    """Against a host, for which `there` is what it sends, or against a pair."""

    reading: Reading
    bar: Level
    """What it was held to."""
    error: str
    """Why the tests failed, if none passed."""


class Verdict(NamedTuple):
    hosts: dict[int, Evidence]
    links: dict[Pair, Evidence]
    undecided: dict[Pair, Evidence]
    """Too few good hosts are left to tell which of the two is at fault, or whether their link."""
    unconfirmed: int
    """Hosts and links that looked bad, and were not tested again often enough."""
    usual: Level
    """A typical link between good hosts; zeros if no test has passed."""
    slow_factor: float
    """How many times as long a transfer had to take to be slow, given the noise."""


def round_robin(hosts: int, number: int) -> list[Pair]:
    """One round of a tournament. All pairs meet once in `hosts - 1` rounds, or `hosts` if odd."""
    circle = hosts - 1 + hosts % 2
    ends = [((number + i) % circle, (number - i) % circle) for i in range(1, (circle + 1) // 2)]
    if circle < hosts:
        ends.append((number, circle))
    return [_pair(*each) for each in ends]


def tournament_rounds(hosts: int) -> int:
    return hosts - 1 + hosts % 2 if hosts > 1 else 0


def _pair(one: int, other: int) -> Pair:
    return (one, other) if one < other else (other, one)


def _level(byte_ns: NDArray[Any], round_trip_us: NDArray[Any]) -> Level:
    """From figures among which infinity stands for no reading."""
    known = [values[np.isfinite(values)] for values in (byte_ns, round_trip_us)]
    return Level(*(typical(values) if values.size else 0.0 for values in known))


class Survey:
    """Iterate over `rounds`, and `record` each pair's outcome before taking the next round."""

    def __init__(self, hosts: int, all_pairs: bool = False) -> None:
        self.rounds_taken = 0
        self.all_pairs = all_pairs or hosts <= _FEW_HOSTS
        self._planned = tournament_rounds(hosts) if self.all_pairs else _SAMPLE_ROUNDS
        self._present = np.ones(hosts, bool)
        # By [sender, receiver]. A pair's tests are counted at [lower, higher] only.
        self._byte_ns = np.full((hosts, hosts), np.inf, np.float32)
        self._round_trip_us = self._byte_ns.copy()
        self._tests = np.zeros((hosts, hosts), np.uint16)
        self._best = np.full((hosts, 3), np.inf)  # each host's, as a Reading
        self._errors: dict[int, dict[int, str]] = defaultdict(dict)  # by host and partner
        self._retests = np.zeros(hosts, int)
        self._again = False
        self._control: Pair | None = None
        self._controls: list[Reading] = []
        self._noise: list[NDArray[Any]] = []  # the factors by which a repeated test may be off

    @property
    def pairs_tested(self) -> int:
        return int(np.count_nonzero(self._tests))

    def best(self, host: int) -> Reading:
        return Reading(*self._best[host].tolist())

    def drop(self, host: int) -> None:
        """It takes no more part, and the tests that failed with it count against nobody."""
        self._present[host] = False
        for partner in self._errors.pop(host, {}):
            del self._errors[partner][host]
            if np.isinf(self._byte_ns[host, partner]):
                self._tests[_pair(host, partner)] = 0

    def record(self, pair: Pair, outcome: Reading | str, starved: float = 0.0) -> None:
        """A text says why the test failed. `starved` is the share of its time for which one end
        was waiting for a core."""
        first, second = pair
        if isinstance(outcome, str):
            if not (self._present[first] and self._present[second]):
                return
            self._errors[first][second] = self._errors[second][first] = outcome
        else:
            there, back, round_trip = outcome
            if pair == self._control:
                self._controls.append(outcome)
            elif self._again:
                before = self._figures(pair)
                ratios = np.divide(outcome, before if np.isfinite(before.there) else outcome)
                stretch = 1 / (1 - min(starved, _MOST_STARVED))
                self._noise.append(np.maximum(np.maximum(ratios, 1 / ratios), stretch))
            for host, peer, out, into in (first, second, there, back), (second, first, back, there):
                self._byte_ns[host, peer] = min(self._byte_ns[host, peer], out)
                self._round_trip_us[host, peer] = min(self._round_trip_us[host, peer], round_trip)
                np.minimum(self._best[host], (out, into, round_trip), out=self._best[host])
        self._tests[pair] += 1

    # Choosing pairs

    def rounds(self) -> Iterator[Round]:
        for each in self._all_rounds():
            if pairs := [pair for pair in each.pairs if all(self._present[h] for h in pair)]:
                self.rounds_taken, self._again = self.rounds_taken + 1, each.again
                yield Round(pairs, each.again)

    def _all_rounds(self) -> Iterator[Round]:
        for number in range(self._planned):
            working = np.isfinite(self._best[:, 0])
            if number >= _HOPELESS_ROUNDS and not working.any():
                break
            # Each further test of these would only wait for its deadline.
            failing = {
                host
                for host, partners in self._errors.items()
                if not working[host] and working[list(partners)].sum() >= _WITNESSES
            }
            pairs = round_robin(len(working), number)
            yield Round([pair for pair in pairs if failing.isdisjoint(pair)], False)
        for _ in range(max(_FOLLOW_UP_ROUNDS, self._planned)):
            usual, good = self._judge_hosts()
            _, sound, doubtful, _ = self._judge_links(good)
            free = good.copy()
            pairs = [*self._retest_hosts(usual, good, free), *self._retest_links(doubtful, free)]
            if not pairs:
                return
            # A sound link is tested too: if it has slowed as well, the cause is the hosts' load.
            self._control = _first(sound & np.outer(free, free))
            yield Round([*pairs, self._control] if self._control else pairs, True)
            if not self._control:
                self._control = _first(sound)
                yield Round([self._control] if self._control else [], True)

    def _retest_hosts(self, usual: Level, good: Mask, free: Mask) -> Iterator[Pair]:
        """Each suspect meets the free good host that it has met least, the quickest first."""
        suspects, any_good = self._present & ~good, good.any()
        partners = free if any_good else suspects.copy()
        by_speed = np.argsort(self._best[:, :2].max(axis=1), kind="stable")
        for host in np.flatnonzero(suspects).tolist():
            if not (any_good or partners[host]) or self._is_settled(host, usual, good):
                continue
            candidates = by_speed[partners[by_speed] & (by_speed != host)]
            if candidates.size:
                partner = int(candidates[self._tests_of(host)[candidates].argmin()])
                partners[[host, partner]] = False
                self._retests[[host] if any_good else [host, partner]] += 1
                yield _pair(host, partner)

    def _is_settled(self, host: int, usual: Level, good: Mask) -> bool:
        if np.isfinite(self._best[host, 0]):
            return bool(self._retests[host] >= usual.retests(*self._best[host]))
        tests = self._tests_of(host)
        enough = min(_WITNESSES, good.sum())
        return bool(tests.sum() >= 2 and np.count_nonzero(tests[good]) >= enough)

    def _retest_links(self, doubtful: Mask, free: Mask) -> Iterator[Pair]:
        """Those that are nearest to a verdict come first."""
        order = np.argsort(-self._tests[doubtful].astype(int), kind="stable")
        for first, second in np.argwhere(doubtful)[order].tolist():
            if free[first] and free[second]:
                free[first] = free[second] = False
                yield first, second

    def _tests_of(self, host: int) -> NDArray[Any]:
        counts: NDArray[Any] = self._tests[host] + self._tests[:, host]
        return counts

    # Judging

    def _judge_hosts(self) -> tuple[Level, Mask]:
        """The usual level of a host's best link, and the good hosts."""
        usual = self._under_load(_level(self._best[:, :2], self._best[:, 2]))
        return usual, self._present & ~usual.slow(*self._best.T)

    def _judge_links(self, good: Mask) -> tuple[Level, Mask, Mask, Mask]:
        """Of the tested links between good hosts: the usual level, and the sound, the doubtful and
        the bad ones. One that never passed a test is infinitely slow."""
        usual = self._under_load(self._link_level(good))
        figures = self._byte_ns, self._byte_ns.T, self._round_trip_us
        tested = (self._tests > 0) & np.outer(good, good)
        slow = tested & usual.slow(*figures)
        confirmed = self._tests > np.where(np.isinf(self._byte_ns), 1, usual.retests(*figures))
        return usual, tested & ~slow, slow & ~confirmed, slow & confirmed

    def _link_level(self, good: Mask) -> Level:
        """That of all links, if none between good hosts has a reading."""
        among = np.ix_(good, good)
        level = _level(self._byte_ns[among], self._round_trip_us[among])
        return level if level.byte_ns else _level(self._byte_ns, self._round_trip_us)

    def _under_load(self, usual: Level) -> Level:
        """Raised by as much as repeated tests disagreed or lacked a core, and to what the sound
        links took while the suspects were tested again."""
        level = np.array(usual)
        if len(self._noise) >= _RETESTS:
            waking = np.array([0, WAKING_US])  # it grows too, as whole time slices are lost
            level = (level + waking) * np.median(_by_kind(self._noise), axis=0) - waking
        if len(self._controls) >= _RETESTS:
            level = np.maximum(level, np.median(_by_kind(self._controls), axis=0))
        return Level(*level.tolist())

    def _figures(self, pair: Pair) -> Reading:
        figures = self._byte_ns[pair], self._byte_ns[pair[::-1]], self._round_trip_us[pair]
        return Reading(*map(float, figures))

    def _against_link(self, pair: Pair, usual: Level) -> Evidence:
        reading = self._figures(pair)
        error = self._errors[pair[0]][pair[1]] if np.isinf(reading.there) else ""
        return Evidence(reading, usual, error)

    def verdict(self) -> Verdict:
        """It accuses only what has been tested again, so it may be asked for at any time."""
        usual, good = self._judge_hosts()
        hosts, unwitnessed, unconfirmed = {}, [], 0
        for host in np.flatnonzero(self._present & ~good).tolist():
            if not self._is_settled(host, usual, good):
                unconfirmed += bool(self._tests_of(host).any())
                continue
            if np.count_nonzero(self._tests_of(host)[good]) < 2:
                unwitnessed.append(host)
                continue
            best = self.best(host)
            error = [*self._errors[host].values()][-1] if np.isinf(best.there) else ""
            hosts[host] = Evidence(best, usual, error)
        undecided = {}
        for host in unwitnessed:
            for partner in np.flatnonzero(self._present & (self._tests_of(host) > 0)).tolist():
                evidence = self._against_link(_pair(host, partner), usual)
                if partner not in hosts and usual.slow(*evidence.reading):
                    undecided[_pair(host, partner)] = evidence
        usual, _, doubtful, bad = self._judge_links(good)
        pairs = [(first, second) for first, second in np.argwhere(bad).tolist()]
        links = {pair: self._against_link(pair, usual) for pair in pairs}
        quiet = self._link_level(good)
        factor = slow_above(usual.byte_ns / quiet.byte_ns if quiet.byte_ns else 1)
        return Verdict(hosts, links, undecided, unconfirmed + int(doubtful.sum()), quiet, factor)


def _by_kind(readings: Any) -> NDArray[Any]:
    """As the columns of a Level, with the worse direction of each."""
    there, back, round_trip = np.transpose(readings)
    return np.column_stack([np.maximum(there, back), round_trip])


def _first(links: Mask) -> Pair | None:
    first, second = divmod(int(links.argmax()), len(links))
    return (first, second) if links[first, second] else None
