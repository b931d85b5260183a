"""The outcome of a run, in words: what is at fault, and which hosts to leave out."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from anycomm.harness.doctor_links.survey import Evidence, Level, Reading, Survey
from anycomm.harness.slowness import SLOW_FACTOR


class Host(NamedTuple):
    name: str
    ranks: list[int]


class Loss(NamedTuple):
    """Why a rank, and so its host, takes no more part."""

    kind: str
    detail: str


class Finding(NamedTuple):
    hosts: tuple[int, ...]
    """The numbers of one host, or of a link's two."""
    kind: str
    """slow, failing, dead, hung, unreachable or absent."""
    detail: str


@dataclass
class Report:
    launcher: str
    hosts: list[Host]
    backend: str | None = None
    bad_hosts: list[Finding] = field(default_factory=list)
    bad_links: list[Finding] = field(default_factory=list)
    undecided: list[Finding] = field(default_factory=list)
    """The fault is in one of the two hosts, or between them."""
    absent_ranks: list[int] = field(default_factory=list)
    obstacles: list[str] = field(default_factory=list)
    """What kept the run from finishing its tests."""
    refused: bool = False
    """No host can use the backend."""
    all_pairs: bool = False
    """Whether all pairs were to be tested."""
    rounds: int = 0
    pairs_tested: int = 0
    usual: Level = field(default_factory=lambda: Level(0.0, 0.0))
    slow_factor: float = SLOW_FACTOR
    best: dict[int, Reading] = field(default_factory=dict)
    """Each host's best figures, if one of its tests passed."""

    @property
    def pairs(self) -> int:
        return len(self.hosts) * (len(self.hosts) - 1) // 2

    @property
    def healthy(self) -> bool:
        found = self.bad_hosts or self.bad_links or self.undecided or self.absent_ranks
        return not (found or self.obstacles)

    @property
    def status(self) -> int:
        return 0 if self.healthy else 2 if self.refused else 1

    def add(self, survey: Survey) -> None:
        """Take a survey's figures and its verdict."""
        verdict = survey.verdict()
        self.rounds, self.pairs_tested = survey.rounds_taken, survey.pairs_tested
        self.all_pairs, self.usual = survey.all_pairs, verdict.usual
        self.slow_factor = verdict.slow_factor
        everyone = {host: survey.best(host) for host in range(len(self.hosts))}
        self.best = {host: best for host, best in everyone.items() if best.there < float("inf")}
        self.bad_hosts += [self._finding((host,), each) for host, each in verdict.hosts.items()]
        self.bad_links += [self._finding(*each) for each in verdict.links.items()]
        self.undecided += [self._finding(*each) for each in verdict.undecided.items()]
        if count := verdict.unconfirmed:
            self.obstacles.append(f"hosts or links that looked bad, but were not retested: {count}")

    def _finding(self, hosts: tuple[int, ...], evidence: Evidence) -> Finding:
        (there, back, round_trip_us), bar, error = evidence
        usual = self.usual
        if error:
            return Finding(hosts, "failing", f"every test failed: {error}")
        ways = ["sends", "receives"]
        if len(hosts) == 2:
            ways = [f"from {self.hosts[host].name}" for host in hosts]
        slow = [
            f"{way} {rate_text(byte_ns)}"
            for way, byte_ns in zip(ways, (there, back), strict=True)
            if bar.slow_transfer(byte_ns)
        ]
        parts = [f"{' and '.join(slow)}, against {rate_text(usual.byte_ns)}"] if slow else []
        if bar.slow_round_trip(round_trip_us):
            parts.append(
                f"round trip {time_text(round_trip_us)}, against {time_text(usual.round_trip_us)}"
            )
        return Finding(hosts, "slow", "; ".join(parts))

    def exclude(self) -> list[str]:
        """A job that leaves these hosts out meets none of the faults that were found.

        Undecided hosts are not listed if that would leave none.
        """
        chosen = {finding.hosts[0] for finding in self.bad_hosts}
        undecided = {host for finding in self.undecided for host in finding.hosts}
        if len(chosen | undecided) < len(self.hosts):
            chosen |= undecided
        links = [finding.hosts for finding in self.bad_links]
        while links := [ends for ends in links if chosen.isdisjoint(ends)]:
            counts = Counter(host for ends in links for host in ends)
            chosen.add(max(counts, key=lambda host: (counts[host], host)))
        return list(dict.fromkeys(self.hosts[host].name for host in sorted(chosen)))


def rate_text(byte_ns: float) -> str:
    gigabits = 8 / byte_ns
    return f"{gigabits:,.1f} Gbit/s" if gigabits >= 1 else f"{gigabits * 1000:.3g} Mbit/s"


def time_text(microseconds: float) -> str:
    return f"{microseconds / 1000:,.1f} ms" if microseconds >= 1000 else f"{microseconds:.0f} µs"
