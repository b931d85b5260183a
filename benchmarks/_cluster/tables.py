"""Markdown tables."""

from collections.abc import Sequence

from _targets.lines import Line

from anycomm.harness.bench._sizes import size_text
from anycomm.harness.bench._table import TableFormat
from anycomm.harness.statistics import median


def table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(3, *map(len, column)) for column in zip(headings, *rows, strict=True)]
    lines = [headings, ["-" * width for width in widths], *rows]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def by_size(cells: dict[tuple[str, int], str]) -> str:
    """A row for each operation, and a column for each size."""
    sizes = sorted({nbytes for _, nbytes in cells})
    names = dict.fromkeys(name for name, _ in cells)
    rows = [[name, *(cells.get((name, nbytes), "") for nbytes in sizes)] for name in names]
    return table(["", *(size_text(nbytes) if nbytes else "no array" for nbytes in sizes)], rows)


def _figure(line: Line) -> str:
    interval = " [{:.2f}, {:.2f}]".format(*line.figure.interval) if line.figure.interval else ""
    return f"{line.figure.value:.2f}{line.unit}{interval}"


def timings(lines: Sequence[Line]) -> str:
    """Paired points, with each side's time."""
    rows, time = [], TableFormat().time
    for line in lines:
        pair = line.comparison
        assert pair
        times = (time(median(side)).strip() for side in (pair.ours, pair.theirs))
        rows.append([line.what, *times, f"{pair.peer}, {pair.variant}", _figure(line)])
    return table(["", "anycomm", "peer", "fastest peer", "paired median [95%]"], rows)


def targets(lines: Sequence[tuple[str, str, Line]]) -> str:
    """Each line comes with its row and its link."""
    rows = [
        [
            row,
            link,
            line.what,
            _figure(line),
            "{} {:g}".format(*line.goal) if line.goal else "",
            line.verdict,
        ]
        for row, link, line in lines
    ]
    return table(["row", "link", "", "measured [95%]", "target", ""], rows)
