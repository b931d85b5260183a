"""The text and the JSON that report the lines."""

from collections.abc import Sequence
from typing import Any

from _targets.lines import Line
from anycomm.harness.bench._table import TableFormat
from anycomm.harness.statistics import median

_COLUMNS = "  {:<48}{:>10}{:>10}  {:<23} {:<15} {:<9}{:<21} {}"
HEADINGS = _COLUMNS.format(
    "", "anycomm", "peer", "  paired median", "95% interval", "target", "", "fastest peer"
)
_MAIN_TARGETS = {
    "shm-all": ("shm, the whole set", "mpi4py"),
    "mpi-all": ("mpi, the whole set", "mpi4py"),
    "deepspeed": ("shm all_reduce of torch tensors", "DeepSpeed"),
    "previous": ("the other timed rows", "an earlier commit"),
    "in-flight": ("many works in flight", "few"),
}


def machine(facts: dict[str, Any]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in facts["versions"].items())
    return f"{facts['cores']} cores of {facts['cpu']}, {facts['system']}\n{versions}"


def _cells(line: Line) -> tuple[str, str, str]:
    interval = "[{:.2f}, {:.2f}]".format(*line.figure.interval) if line.figure.interval else ""
    goal = "{} {:g}".format(*line.goal) if line.goal else ""
    return f"{line.figure.value:6.2f}{line.unit}", interval, goal


def text(line: Line, every_variant: bool) -> str:
    pair, time = line.comparison, TableFormat().time
    times = [time(median(pair.ours)), time(median(pair.theirs))] if pair else ["", ""]
    peer = ", ".join(filter(None, (pair.peer, pair.variant))) if pair else ""
    if pair and every_variant and len(pair.variants) > 1:
        each = (f"{name} {time(median(us))}" for name, us in pair.variants.items())
        peer += f" ({', '.join(each)})"
    return _COLUMNS.format(line.what, *times, *_cells(line), line.verdict, peer).rstrip()


def closing_table(lines: Sequence[tuple[str, Line]], asked: Sequence[str]) -> str:
    """The main targets, from the headlines of the rows that were asked for."""
    table = [("anycomm", "against", "measured", "95% interval", "target", "", "")]
    for name, titles in _MAIN_TARGETS.items():
        headlines = [line for row, line in lines if row == name and line.headline]
        for line in headlines:
            figure, interval, goal = _cells(line)
            table.append((*titles, figure.strip(), interval, goal, line.verdict, line.what))
        if name in asked and not headlines:
            table.append((*titles, "NOT MEASURED", "", "", "", ""))
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    rows = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
    return "\n".join(rows) if len(rows) > 1 else ""


def saved(row: str, line: Line) -> dict[str, Any]:
    fields = {"row": row, **line._asdict(), "figure": line.figure._asdict()}
    comparison = line.comparison and line.comparison._asdict()
    return fields | {"comparison": comparison, "verdict": line.verdict}
