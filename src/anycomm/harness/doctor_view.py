"""Shows a diagnosis, on a terminal or as JSON."""

from collections import defaultdict
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from anycomm._control.faults import name_ranks, spans
from anycomm.harness.doctor import Diagnosis, majority

_STYLES = {"passed": "green", "skipped": "dim", "failed": "bold red", "unavailable": "bold red"}


def show(diagnosis: Diagnosis, console: Console) -> None:
    size, hosts = diagnosis.size, len({facts.host_key for facts in diagnosis.ranks})
    where = f" on {hosts} host{'s' * (hosts > 1)}" if diagnosis.all_joined else ", not all seen"
    console.print(f"{size} rank{'s' * (size > 1)}{where}; launcher: {diagnosis.launcher}\n")
    console.print(_ranks(diagnosis))
    console.print()
    for label, tables in (
        ("versions", [facts.versions for facts in diagnosis.ranks]),
        ("variables", [facts.variables for facts in diagnosis.ranks]),
    ):
        if items := [_item(name, value) for name, value in majority(tables).items() if value]:
            console.print(Text(f"{label}: {', '.join(items)}"), soft_wrap=True)
    console.print()
    show_problems(diagnosis, console)


def show_problems(diagnosis: Diagnosis, console: Console) -> None:
    """Each backend's status and the findings, unwrapped so that they can be searched and copied."""
    width = max(len(result.backend) for result in diagnosis.results)
    for result in diagnosis.results:
        status = (result.status, _STYLES[result.status])
        detail = f": {result.message}" if result.message else ""
        console.print(Text.assemble(f"{result.backend:{width}}  ", status, detail), soft_wrap=True)
    for finding, ranks in diagnosis.findings.items():
        level = ("fault", "bold red") if finding.fatal else ("warning", "yellow")
        body = f" ({finding.area}, {name_ranks(ranks)}): {finding.cause}\n  fix: {finding.fix}"
        console.print(Text.assemble("\n", level, body), soft_wrap=True)
    if not diagnosis.healthy:
        verdict = Text("The job is not healthy.", "bold red")
    elif diagnosis.size == 1:
        verdict = Text("One rank has no connections to test: give -n 2, or use your launcher.")
    else:
        verdict = Text("The job is healthy.", "bold green")
    console.print()
    console.print(verdict, soft_wrap=True)


def to_json(diagnosis: Diagnosis) -> dict[str, Any]:
    return {
        "format": "anycomm-doctor",
        "version": 1,
        "healthy": diagnosis.healthy,
        "launcher": diagnosis.launcher,
        "size": diagnosis.size,
        "ranks": [
            {
                "rank": facts.rank,
                "host": facts.host,
                "devices": _devices(diagnosis, facts.rank),
                "cores": len(facts.cores),
                "versions": facts.versions,
                "variables": facts.variables,
            }
            for facts in diagnosis.ranks
        ],
        "backends": [
            {"backend": result.backend, "status": result.status, "message": result.message}
            for result in diagnosis.results
        ],
        "findings": [
            {**finding._asdict(), "ranks": ranks} for finding, ranks in diagnosis.findings.items()
        ],
    }


def _devices(diagnosis: Diagnosis, rank: int) -> list[str]:
    return list(
        dict.fromkeys(result.devices[rank] for result in diagnosis.results if result.devices)
    )


def _item(name: str, value: str | None) -> str:
    if name.isupper():
        return f"{name} unset" if value is None else f"{name}={value}"
    return f"{name} {value or 'absent'}"


def _ranks(diagnosis: Diagnosis) -> Table:
    """Ranks that are alike share a row, so that the odd one stands out among hundreds."""
    tables = [{**facts.versions, **facts.variables} for facts in diagnosis.ranks]
    common = majority(tables)
    rows = defaultdict(list)
    for facts, own in zip(diagnosis.ranks, tables, strict=True):
        odd = [
            f"* {_item(name, own.get(name))}" for name in common if own.get(name) != common[name]
        ]
        devices = ", ".join(_devices(diagnosis, facts.rank)) or "-"
        rows[facts.host, devices, len(facts.cores), "\n".join(odd)].append(facts.rank)
    table = Table(box=None, pad_edge=False)
    for heading in ("ranks", "host", "devices", "cores", "differences"):
        table.add_column(heading, overflow="fold")
    for (host, devices, cores, differences), ranks in rows.items():
        marked = Text(differences, "yellow") if differences else Text("none")
        table.add_row(spans(ranks), Text(host), devices, str(cores), marked)
    return table
