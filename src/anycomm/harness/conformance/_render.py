"""What `anycomm check` prints."""

import textwrap
from collections import Counter
from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from anycomm.harness.conformance._catalog import AREAS, area_of
from anycomm.harness.conformance._results import Result, by_backend, tally


def failure(console: Console, result: Result, rule: str) -> None:
    console.print(Text(f"FAILED {result.case} on {result.backend}", "bold red"), soft_wrap=True)
    body = textwrap.indent(f"{result.message}\nrule: {rule}\nrerun: {result.rerun}", "  ")
    console.print(Text(body + "\n"), soft_wrap=True)


def _cell(results: Sequence[Result]) -> Text:
    counts = tally(results)
    if counts["failed"]:
        return Text(f"{counts['failed']}/{len(results)} FAILED", "bold red")
    if not counts["passed"]:
        return Text("skipped", "yellow")
    of = f"/{len(results)}" if counts["skipped"] else ""
    return Text(f"{counts['passed']}{of} ok", "green")


def summary(console: Console, results: Sequence[Result], ranks: int) -> None:
    """The matrix of backends against areas, the reasons for skips, and the totals."""
    groups = by_backend(results)
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    table.add_column(f"{ranks} rank{'s' * (ranks > 1)}")
    for backend in groups:
        table.add_column(Text(backend), justify="right", overflow="fold")
    for area in AREAS:
        cells = [[r for r in group if area_of(r.case) == area] for group in groups.values()]
        if any(cells):
            table.add_row(area, *map(_cell, cells))
    seconds = (sum(result.seconds for result in group) for group in groups.values())
    table.add_row("seconds", *(f"{value:.1f}" for value in seconds), style="dim")
    console.print(table)
    console.print()
    reasons = Counter(result.message for result in results if result.status == "skipped")
    for reason, count in reasons.items():
        console.print(Text(f"{count} skipped: {reason}", "yellow"), soft_wrap=True)
    counts = tally(results)
    line = ", ".join(f"{counts[status]} {status}" for status in ("passed", "failed", "skipped"))
    if not counts["passed"] and not counts["failed"]:
        line += ": a run in which nothing passed is a failure"
    good = counts["passed"] and not counts["failed"]
    console.print(Text(line, "bold green" if good else "bold red"), soft_wrap=True)
