"""Shows a report, on a terminal or as JSON. On a terminal it fits a screen at any size."""

import shlex
from collections.abc import Iterator
from typing import Any

from rich.text import Text

from anycomm._control.faults import name_ranks
from anycomm.harness.doctor_links import hostlist
from anycomm.harness.doctor_links.report import Finding, Report, rate_text, time_text
from anycomm.harness.doctor_links.survey import tournament_rounds

_MOST_FINDINGS = 8
_MOST_DETAIL = 120
_MOST_PLAIN_NAMES = 8
_NOISY_FACTOR = 2.5


def lines(report: Report) -> Iterator[Text]:
    ranks = sum(len(host.ranks) for host in report.hosts) + len(report.absent_ranks)
    backend = f"; backend: {report.backend}" if report.backend else ""
    where = f"{_count(ranks, 'rank')} on {_count(len(report.hosts), 'host')}"
    unnamed = " or more" * bool(report.absent_ranks and all(host.ranks for host in report.hosts))
    yield Text(f"{where}{unnamed}; launcher: {report.launcher}{backend}")
    if report.pairs:
        yield from map(Text, _coverage(report))
    if not report.healthy:
        yield Text()
        yield from _problems(report)
    yield Text()
    yield from _conclusion(report)


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _coverage(report: Report) -> Iterator[str]:
    tested = f"tested {report.pairs_tested:,} of {_count(report.pairs, 'pair')}"
    yield f"{tested} in {_count(report.rounds, 'round')}"
    if report.best:
        byte_ns, round_trip_us = report.usual
        yield f"a typical link: {rate_text(byte_ns)}, round trip {time_text(round_trip_us)}"
    if report.slow_factor > _NOISY_FACTOR:
        factor = f"{report.slow_factor:.1f}"
        yield f"the readings were noisy, so only a link {factor} times as slow could be found"
    if missed := report.pairs - report.pairs_tested:
        rounds = tournament_rounds(len(report.hosts))
        sampled = bool(report.rounds) and not report.all_pairs
        more = f"; --all-pairs tests them all, in about {rounds:,} rounds" * sampled
        yield f"not tested: {_count(missed, 'link')}{more}"


def _problems(report: Report) -> Iterator[Text]:
    groups = {
        "bad host": report.bad_hosts,
        "bad link": report.bad_links,
        "undecided": report.undecided,
    }
    room = _MOST_FINDINGS // max(sum(map(bool, groups.values())), 1)
    for label, findings in groups.items():
        for finding in findings[:room]:
            names = " <-> ".join(report.hosts[host].name for host in finding.hosts)
            detail = finding.detail[:_MOST_DETAIL] + "..." * (len(finding.detail) > _MOST_DETAIL)
            yield Text.assemble((f"{label:9}", "bold red"), f"  {names}: {finding.kind}: {detail}")
        if findings[room:]:
            yield Text(f"{'':9}  and {len(findings) - room:,} more; --json lists them")
    if report.absent_ranks:
        yield Text.assemble(("absent", "bold red"), f"     {name_ranks(report.absent_ranks)}")
    for obstacle in report.obstacles:
        yield Text.assemble(("not done", "yellow"), f"   {obstacle}")


def _conclusion(report: Report) -> Iterator[Text]:
    if report.healthy and not report.pairs:
        yield Text("One host has no links to test: use your launcher on several.")
    elif report.healthy:
        yield Text("No bad host or link was found.", "bold green")
        if report.pairs == 1:
            yield Text("Two hosts have no other link to compare with: judge the figures yourself.")
    if report.undecided:
        few = "With two hosts" if report.pairs == 1 else "Without other good hosts to pair with"
        yield Text(f"{few}, a bad host can't be told from a bad link.")
    if report.bad_links:
        yield Text("Leaving out one end of a bad link avoids it.")
    if names := report.exclude():
        listed = hostlist.compress(names) if len(names) > _MOST_PLAIN_NAMES else ",".join(names)
        yield Text(f"srun --exclude={shlex.quote(listed)}", "bold")
    elif not report.healthy:
        yield Text("No host can be named for --exclude.")


def to_json(report: Report) -> dict[str, Any]:
    def listed(findings: list[Finding]) -> list[dict[str, Any]]:
        return [
            {**finding._asdict(), "hosts": [report.hosts[host].name for host in finding.hosts]}
            for finding in findings
        ]

    def figures(host: int) -> dict[str, float | None]:
        best = report.best.get(host)
        return {
            "send_gbit_s": best and round(8 / best.there, 4),
            "receive_gbit_s": best and round(8 / best.back, 4),
            "round_trip_us": best and round(best.round_trip_us, 1),
        }

    return {
        "format": "anycomm-links",
        "version": 1,
        "healthy": report.healthy,
        "exclude": report.exclude(),
        "bad_hosts": listed(report.bad_hosts),
        "bad_links": listed(report.bad_links),
        "undecided": listed(report.undecided),
        "absent_ranks": report.absent_ranks,
        "not_done": report.obstacles,
        "launcher": report.launcher,
        "backend": report.backend,
        "slow_factor": round(report.slow_factor, 2),
        "rounds": report.rounds,
        "pairs": report.pairs,
        "pairs_tested": report.pairs_tested,
        "hosts": [
            {**host._asdict(), **figures(number)} for number, host in enumerate(report.hosts)
        ],
    }
