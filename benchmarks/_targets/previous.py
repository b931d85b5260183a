"""Compares rows between this checkout and another.

Two versions can't share a process, so each runs its own `targets.py`, in turns. What is compared is
a line's ratio to its peer, from which the machine's drift has already cancelled.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from _targets.jobs import SCRIPT, Bench, Comparison, JobError
from _targets.lines import Line
from anycomm.harness.statistics import RESOLUTION, Ratio, median

TURNS = 4
"""With four jobs each, chance puts all of one version's below all of the other's once in 70."""


def _words(bench: Bench) -> list[str]:
    """The options that both versions understand."""
    words = ["--effort", str(bench.effort), "--largest", str(bench.largest)]
    words += ["--mpich-python", str(bench.mpich_python)] if bench.mpich_python else ["--no-mpich"]
    words += ["--no-bind"] * (not bench.bind)
    words += ["--op", ",".join(bench.ops)] if bench.ops else []
    # Older checkouts refuse a size of 0, and have no point of 1 byte.
    words += ["--sizes", ",".join(str(n or 1) for n in bench.sizes)] if bench.sizes else []
    return words


def _speedups(bench: Bench, row: str, checkout: Path) -> dict[str, float]:
    """One job of the checkout's: how many times as fast as its peer each timed line is."""
    folders = [checkout / "src", *sorted(checkout.glob("plugins/*"))]
    path = os.pathsep.join(filter(None, [*map(str, folders), os.environ.get("PYTHONPATH")]))
    with tempfile.TemporaryDirectory() as folder:
        saved = Path(folder, "lines.json")
        script = checkout / "benchmarks" / "targets.py"
        done = subprocess.run(
            [sys.executable, script, "--only", row, *_words(bench), "--json", saved],
            env=os.environ | {"PYTHONPATH": path},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
        )
        if not saved.exists() or "NOT MEASURED" in done.stdout:
            raise JobError(f"{row} failed in {checkout}:\n{done.stdout[-4000:]}")
        lines = json.loads(saved.read_text())["lines"]
    # Older checkouts save a comparison as "race", with the same fields under other names.
    pairs = {line["what"]: line.get("comparison") or line.get("race") for line in lines}
    return {what: Comparison(*pair.values()).speedup.value for what, pair in pairs.items() if pair}


def compare(bench: Bench, row: str, other: Path) -> Iterator[Line]:
    """An interval runs from this version's worst job over the other's best, to the reverse."""
    checkouts = (SCRIPT.parent.parent, other)
    jobs: tuple[list[dict[str, float]], ...] = ([], [])
    for turn in range(TURNS):
        for side in (turn % 2, 1 - turn % 2):
            jobs[side].append(_speedups(bench, row, checkouts[side]))
        if not jobs[0][0]:  # the filters leave nothing of this row
            return
    for what in jobs[0][0]:
        if what not in jobs[1][0]:
            raise JobError(f"{other} has no line `{what}` in {row}")
        now, before = ([job[what] for job in side] for side in jobs)
        interval = min(now) / max(before), max(now) / min(before)
        figure = Ratio(median(now) / median(before), interval)
        yield Line(f"{row}: {what}", figure, "x as fast", (">=", 1 - RESOLUTION), tie_meets=True)
