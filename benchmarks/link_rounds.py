"""The rounds that `doctor --links` takes, simulated: python benchmarks/link_rounds.py [--hosts N].

The product's own scheduling and verdict run against a model of the links. Exits 1 if a verdict
differs from the faults that the tested links hold.
"""

import argparse
import random
import sys
import time
from dataclasses import dataclass, field

from anycomm.harness.doctor_links.report import Host, Report
from anycomm.harness.doctor_links.survey import Pair, Reading, Survey, round_robin

BYTE_NS, ROUND_TRIP_US = 0.08, 30.0  # 100 Gbit/s


@dataclass
class Model:
    """The faults of a cluster. What is slow takes `factor` times as long, in one direction."""

    hosts: int
    slow_senders: set[int] = field(default_factory=set)
    slow_receivers: set[int] = field(default_factory=set)
    delayed: set[int] = field(default_factory=set)
    failing: set[int] = field(default_factory=set)
    slow_links: set[Pair] = field(default_factory=set)
    """Each as its sender and its receiver."""
    cut_links: set[Pair] = field(default_factory=set)
    factor: float = 4.0
    noise: float = 0.2
    """The mean of the random share by which a reading is too long."""
    seed: int = 0

    def __post_init__(self) -> None:
        self._random = random.Random(self.seed)

    @property
    def bad_hosts(self) -> set[int]:
        return self.slow_senders | self.slow_receivers | self.delayed | self.failing

    @property
    def bad_links(self) -> set[Pair]:
        return {(min(ends), max(ends)) for ends in self.slow_links | self.cut_links}

    def test(self, pair: Pair) -> Reading | str:
        if pair in self.cut_links or not self.failing.isdisjoint(pair):
            return "timed out"
        round_trip = ROUND_TRIP_US + 5000 * len(self.delayed.intersection(pair))
        figures = self._byte_ns(*pair), self._byte_ns(*pair[::-1]), round_trip
        return Reading(*(each * (1 + self.noise * self._random.expovariate(1)) for each in figures))

    def _byte_ns(self, sender: int, receiver: int) -> float:
        slow = sender in self.slow_senders or receiver in self.slow_receivers
        return BYTE_NS * (self.factor if slow or (sender, receiver) in self.slow_links else 1)


def simulate(model: Model, all_pairs: bool = False) -> Report:
    survey = Survey(model.hosts, all_pairs)
    for each in survey.rounds():
        busy = [host for pair in each.pairs for host in pair]
        assert len(set(busy)) == len(busy), "a host is in two pairs of one round"
        for pair in each.pairs:
            survey.record(pair, model.test(pair))
    report = Report("slurm", [Host(f"node{host:04}", [host]) for host in range(model.hosts)])
    report.add(survey)
    return report


def accused(report: Report) -> tuple[set[int], set[tuple[int, ...]]]:
    return {each.hosts[0] for each in report.bad_hosts}, {each.hosts for each in report.bad_links}


def scenarios(hosts: int) -> list[tuple[str, Model, bool]]:
    some = random.Random(0).sample(range(hosts), hosts // 10)
    mixed = {"slow_senders": {*some[:5]}, "delayed": {*some[5:7]}, "failing": {*some[7:10]}}
    sampled, unsampled = ({round_robin(hosts, number)[1]} for number in (0, 9))
    return [
        ("healthy", Model(hosts), False),
        ("1 slow host", Model(hosts, slow_senders={some[0]}), False),
        ("10 slow, delayed or failing hosts", Model(hosts, **mixed), False),
        (f"{len(some)} slow hosts", Model(hosts, slow_senders={*some}), False),
        ("1 slow link, among those sampled", Model(hosts, slow_links=sampled), False),
        ("all pairs, healthy", Model(hosts), True),
        ("all pairs, 1 slow link, 10 bad hosts", Model(hosts, slow_links=unsampled, **mixed), True),
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, default=1024)
    hosts = parser.parse_args().hosts
    if hosts < 100:
        parser.error("--hosts must be 100 or more, to hold the faults")
    print(f"{hosts:,} simulated hosts; one pair after another takes {hosts * (hosts - 1):,} turns")
    print(f"{'':38}{'rounds':>7}{'pairs':>9}{'bad hosts':>11}{'bad links':>11}{'CPU s':>7}")
    wrong = False
    for name, model, all_pairs in scenarios(hosts):
        began = time.process_time()
        report = simulate(model, all_pairs)
        links = {ends for ends in model.bad_links if model.bad_hosts.isdisjoint(ends)}
        right = accused(report) == (model.bad_hosts, links) and not report.undecided
        wrong |= not right
        print(
            f"{name:38}{report.rounds:7,}{report.pairs_tested:9,}{len(report.bad_hosts):11}"
            f"{len(report.bad_links):11}{time.process_time() - began:7.1f}"
            + ("" if right else "  WRONG")
        )
    return int(wrong)


if __name__ == "__main__":
    sys.exit(main())
