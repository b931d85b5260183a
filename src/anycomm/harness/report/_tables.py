"""The page's tables: figures, conformance and the environment."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from anycomm.harness.report import _format
from anycomm.harness.report._figures import against_baseline, interval
from anycomm.harness.report._read import Check
from anycomm.harness.report._series import CurveGroup
from anycomm.harness.results import Result, Run


def _time(value: float | None) -> str:
    return "" if value is None else _format.duration(value)


def _number(value: float | None) -> str:
    return "" if value is None else _format.number(value)


def _range(result: Result) -> str:
    return " to ".join(map(_time, interval(result) or ()))


def _over_ranks(result: Result) -> str:
    times = result.rank_us
    return f"{_time(min(times))} to {_time(max(times))}" if times else ""


def _overhead(result: Result) -> str:
    ratio = against_baseline(result)
    return f"{ratio.value:.2f}{_format.TIMES}{' (tie)' * ratio.tie}" if ratio else ""


def _overlap(result: Result) -> str:
    share = result.compute.overlap if result.compute else None
    return "" if share is None else f"{share:.0%}"


def _error(result: Result) -> str:
    error = result.quantisation.max_error if result.quantisation else None
    return "" if error is None else f"{error:.1e}"


def _part(path: str, show: Callable[[float | None], str]) -> Callable[[Result], str]:
    part, name = path.split(".")
    return lambda result: show(getattr(getattr(result, part), name, None))


_COLUMNS: dict[str, Callable[[Result], str]] = {
    "time": lambda result: _time(result.time_us),
    "95% interval": _range,
    "p95": lambda result: _time(result.p95_us),
    "p99": lambda result: _time(result.p99_us),
    "over ranks": _over_ranks,
    "algbw, GB/s": lambda result: _number(result.algbw),
    "busbw, GB/s": lambda result: _number(result.busbw),
    "library alone": _part("baseline.time_us", _time),
    "over the library": _overhead,
    "pair's busbw": _part("pair.busbw", _number),
    "sum of busbw": _part("pair.sum_busbw", _number),
    "quantise": _part("quantisation.quantise_us", _time),
    "communicate": _part("quantisation.communicate_us", _time),
    "dequantise": _part("quantisation.dequantise_us", _time),
    "error": _error,
    "communication alone": _part("compute.communicate_us", _time),
    "compute alone": _part("compute.compute_us", _time),
    "both": _part("compute.both_us", _time),
    "overlap": _overlap,
    "path": lambda result: result.path or "",
    "wrong": lambda result: "unchecked" if result.wrong is None else str(result.wrong),
}


def figures(group: CurveGroup) -> tuple[list[str], list[list[str]]]:
    """The headings and rows of a group's table, without its empty columns."""
    rows = [
        [_format.size(size), curve.label, *(cell(curve.points[size]) for cell in _COLUMNS.values())]
        for size in group.sizes
        for curve in group.curves
        if size in curve.points
    ]
    headings = ["size", "contender", *_COLUMNS]
    kept = [at for at in range(len(headings)) if any(row[at] for row in rows)]
    return [headings[at] for at in kept], [[row[at] for at in kept] for row in rows]


@dataclass
class Conformance:
    backends: list[str] = field(default_factory=list)
    groups: dict[str, dict[str, Counter[str]]] = field(default_factory=dict)
    """The count of each status, by the first part of a case's name and by backend."""
    totals: dict[str, Counter[str]] = field(default_factory=dict)
    failures: list[Check] = field(default_factory=list)
    skips: dict[tuple[str, str], list[str]] = field(default_factory=dict)
    """The skipped cases, by backend and reason."""


def conformance(files: dict[str, list[Check]]) -> Conformance:
    found = Conformance()
    uses = Counter(name for checks in files.values() for name in {c.backend for c in checks})
    for file, checks in files.items():
        for check in checks:
            backend = check.backend if uses[check.backend] == 1 else f"{check.backend} ({file})"
            group = check.case.replace("[", "/").partition("/")[0]
            found.groups.setdefault(group, {}).setdefault(backend, Counter())[check.status] += 1
            found.totals.setdefault(backend, Counter())[check.status] += 1
            if check.status == "failed":
                found.failures.append(check._replace(backend=backend))
            elif check.status == "skipped":
                found.skips.setdefault((backend, check.message), []).append(check.case)
    found.backends = list(found.totals)
    return found


def environment(run: Run) -> dict[str, list[tuple[str, str]]]:
    """Names and values under headings."""
    statistics = dict.fromkeys(result.statistic for result in run.results if result.statistic)
    flat = {key: value for key, value in run.environment.items() if not isinstance(value, dict)}
    nested = {key: value for key, value in run.environment.items() if isinstance(value, dict)}
    sections = {"run": flat | {"statistic": list(statistics)}} | nested
    sections["options"] = run.settings
    return {name: rows for name, values in sections.items() if (rows := list(_entries(values)))}


def _entries(values: dict[str, Any]) -> Iterator[tuple[str, str]]:
    for name, value in values.items():
        if name.endswith("_bytes") and type(value) is int and 0 <= value < 2**63:
            yield name.removesuffix("_bytes"), _format.size(value)
        elif value not in (None, "", [], {}):
            items = value if isinstance(value, list) else [value]
            separator = "\n" if any(isinstance(item, dict) for item in items) else ", "
            yield name, separator.join(map(_plain, items))


def _plain(value: object) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{name} {item}" for name, item in value.items())
    return {True: "yes", False: "no"}[value] if isinstance(value, bool) else str(value)
