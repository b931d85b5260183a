"""Reads any of the files that `report` and `compare` take."""

import json
import os
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from anycomm.harness import results
from anycomm.harness.bench.catalog import CATALOG
from anycomm.harness.report import _nccl, _osu
from anycomm.harness.report._logs import Hints
from anycomm.harness.report._text import STDIN, read_text, streams
from anycomm.harness.results import FormatError, Result, Run

CHECK_FORMAT = "anycomm-check"
STATUSES = ("passed", "failed", "skipped")

StrPath = str | os.PathLike[str]

_EXPECTED = "expected the JSON of `anycomm bench` or `anycomm check`, or nccl-tests' or OSU's text"


class Check(NamedTuple):
    backend: str
    case: str
    status: str
    message: str


@dataclass
class Findings:
    """Everything in some files. Each run and each list of checks has a name of its own."""

    runs: dict[str, Run] = field(default_factory=dict)
    checks: dict[str, list[Check]] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    def named_results(self) -> list[tuple[str, Result]]:
        return [(name, result) for name, run in self.runs.items() for result in run.results]

    def merged(self) -> Run:
        """All the runs as one file, from which `read` can take them apart again."""
        if len(self.runs) == 1:
            return next(iter(self.runs.values()))
        about = {
            name: {"environment": run.environment, "settings": run.settings, "stopped": run.stopped}
            for name, run in self.runs.items()
        }
        tagged = [
            replace(result, extra=result.extra | {"run": name})
            for name, result in self.named_results()
        ]
        return Run(results=tagged, extra={"runs": about})

    def wrong_data(self) -> list[str]:
        """A sentence for each run whose library gave wrong answers."""
        found = []
        for name, run in self.runs.items():
            wrong = Counter(
                f"{result.backend}{whose} {result.op or ''}".strip()
                for result in run.results
                for whose, timing in (("", result), ("'s bare library in", result.baseline))
                if timing and timing.wrong
            )
            found += [
                f"{name}: {who} gave wrong data in {n} measurement{'s' * (n > 1)}"
                for who, n in wrong.items()
            ]
            if not wrong and run.environment.get("out of bounds values"):
                found.append(f"{name}: its footer says that some data was wrong")
        return found


def read(paths: Iterable[StrPath], *, op: str | None = None, ranks: int | None = None) -> Findings:
    """Read result files, check files and logs. Raises FormatError, naming the file and the cause.

    `op` and `ranks` stand in where a log doesn't say them.
    """
    hints = _hints(op, ranks)
    files = list(dict.fromkeys(os.fspath(path) for path in paths))
    basenames = Counter(Path(path).name for path in files)
    found = Findings()
    for path in files:
        name = Path(path).name if basenames[Path(path).name] == 1 else path
        _read_file(path, "standard input" if path == STDIN else name, hints, found)
    for name, run in found.runs.items():
        if run.stopped:
            found.warnings.append(f"{name}: the run is incomplete: {run.stopped}")
    return found


def _hints(op: str | None, ranks: int | None) -> Hints:
    if ranks is not None and not 1 <= ranks <= 2**20:
        raise ValueError(f"--ranks must be from 1 to {2**20}; got {ranks}")
    if op is None:
        return Hints(None, ranks)
    spelt = {name.replace("_", ""): name for name in (*CATALOG, "hypercube")}
    known = spelt.get(re.sub(r"_perf$|[_-]", "", op.strip().lower()))
    if known is None:
        raise ValueError(f"--op {op!r} is not an operation; choose from {', '.join(CATALOG)}")
    return Hints(known, ranks)


def _read_file(path: str, name: str, hints: Hints, found: Findings) -> None:
    text = read_text(path)
    start = text.lstrip()[:1]
    if not start:
        raise FormatError(f"{path}: it is empty")
    problem = f"it holds no benchmark results; {_EXPECTED}"
    if start in "{[":  # a launcher's line prefix may start this way too
        try:
            data = json.loads(text)
        except (ValueError, RecursionError) as error:
            if start == "{":
                problem = f"it is not valid JSON, and may be cut short: {error}"
        else:
            _read_json(data, path, name, found)
            return
    tables = [
        table
        for lines in streams(text)
        for reader in (_nccl, _osu)
        for table in reader.read(lines, hints)
    ]
    filled = sorted((table for table in tables if table.run.results), key=lambda t: t.line)
    if not filled:
        if start != "{" and re.search(r'"format":\s*"anycomm-', text):
            problem = "it has other text around its JSON; keep only the part from { to }"
        elif tables or re.search(r"#\s*(OSU |nThread |Collective test|size\s+count)", text):
            problem = "the benchmark in it has no complete row of figures; did the run fail?"
        elif "\0" in text[:4096]:
            problem = f"it is not text; {_EXPECTED}"
        raise FormatError(f"{path}: {problem}")
    for number, table in enumerate(filled, 1):
        label = _unused(name if len(filled) == 1 else f"{name} #{number}", found.runs)
        found.runs[label] = table.run
        found.warnings += [f"{label}: {warning}" for warning in table.warnings]
    found.warnings += [
        f"{name}: the run at line {table.line} has no complete row of figures"
        for table in tables
        if not table.run.results
    ]


def _read_json(data: Any, path: str, name: str, found: Findings) -> None:
    kind = data.get("format") if isinstance(data, dict) else None
    if kind == CHECK_FORMAT:
        found.checks[_unused(name, found.checks)] = _checks(data, path)
    elif kind == results.FORMAT:
        run = Run.from_json(data, path)
        if not run.results:
            why = f"; the run stopped: {run.stopped}" if run.stopped else ""
            raise FormatError(f"{path}: it holds no results{why}")
        for label, part in _unmerged(run, name, path).items():
            found.runs[_unused(label, found.runs)] = part
    elif isinstance(data, dict) and "nccl_version" in data:
        raise FormatError(f"{path}: it is nccl-tests' JSON; give the text that it printed instead")
    else:
        raise FormatError(
            f'{path}: it is JSON, but its "format" is neither "{results.FORMAT}" nor '
            f'"{CHECK_FORMAT}"'
        )


def _unmerged(run: Run, name: str, path: str) -> dict[str, Run]:
    """Undoes `Findings.merged`."""
    about = run.extra.get("runs")
    if not isinstance(about, dict):
        return {name: run}
    parts: dict[str, Run] = {}
    for result in run.results:
        label = str(result.extra.pop("run", name))
        if label not in parts:
            fields = about[label] if isinstance(about.get(label), dict) else {}
            empty = {"format": results.FORMAT, "version": results.VERSION, "results": []}
            parts[label] = Run.from_json(fields | empty, path)
        parts[label].results.append(result)
    return parts


def _checks(data: dict[str, Any], path: str) -> list[Check]:
    if data.get("version") != 1:
        raise FormatError(
            f"{path}: it has format version {data.get('version')!r:.20}, and this anycomm reads "
            "version 1; use the anycomm that wrote it"
        )
    entries = data.get("results")
    if not isinstance(entries, list) or not entries:
        raise FormatError(f"{path}: it holds no list of results")
    checks = []
    for index, entry in enumerate(entries):
        for key in ("backend", "case", "status"):
            if not isinstance(entry, dict) or not isinstance(entry.get(key), str):
                raise FormatError(f"{path}: results[{index}].{key} is missing, or is not text")
        if entry["status"] not in STATUSES:
            raise FormatError(
                f"{path}: results[{index}].status must be one of {', '.join(STATUSES)}; "
                f"got {entry['status']!r:.40}"
            )
        message = str(entry.get("message") or "")
        checks.append(Check(entry["backend"], entry["case"], entry["status"], message))
    return checks


def _unused(name: str, taken: dict[str, Any]) -> str:
    label, number = name, 1
    while label in taken:
        number += 1
        label = f"{name} ({number})"
    return label
