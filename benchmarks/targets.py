"""Measures anycomm's speed and memory targets against the libraries called directly.

    python benchmarks/targets.py                      # every row, in about three minutes
    python benchmarks/targets.py --only shm --op pingpong --sizes 8,1K

Exit status: 0 if every target was met, 1 if one was missed, 2 if a measurement failed.
"""

import argparse
import json
import os
import sys
from pathlib import Path
from typing import Any

from _targets import large, paired
from _targets.jobs import Bench, JobError
from _targets.rows import ROWS, Line

from anycomm._launch.detect import detect
from anycomm.harness.bench._environment import Place, describe
from anycomm.harness.bench._sizes import parse_size
from anycomm.harness.bench._table import Look
from anycomm.harness.statistics import median

_PROGRAMS = {"paired": paired.compare, "memory": large.memory, "linearity": large.linearity}
_MPICH = Path(__file__).absolute().parent.parent / ".venv-mpich/bin/python"
_COLUMNS = "  {:<36}{:>10}{:>10}  {:<23} {:<15} {:<9}{:<21} {}"


def _be_a_rank(job: dict[str, Any]) -> None:
    launch = detect()
    if job["cores"]:
        os.sched_setaffinity(0, job["cores"])
    elif job["bind"]:
        paired.bind(launch.rank, launch.size)
    found = list(_PROGRAMS[job["program"]](job))
    if launch.rank == 0:
        Path(job["folder"], "found.json").write_text(json.dumps(found))


def _text(line: Line, every_variant: bool) -> str:
    comparison, time = line.comparison, Look().time
    times = (
        [time(median(comparison.ours)), time(median(comparison.theirs))] if comparison else ["", ""]
    )
    peer = ", ".join(filter(None, (comparison.peer, comparison.variant))) if comparison else ""
    if comparison and every_variant and len(comparison.variants) > 1:
        peer += f" ({', '.join(f'{name} {time(median(us))}' for name, us in comparison.variants.items())})"
    interval = "[{:.2f}, {:.2f}]".format(*line.figure.interval) if line.figure.interval else ""
    goal = "{} {:g}".format(*line.goal) if line.goal else ""
    figure = f"{line.figure.value:6.2f}{line.unit}"
    return _COLUMNS.format(line.what, *times, figure, interval, goal, line.verdict, peer).rstrip()


def _saved(row: str, line: Line) -> dict[str, Any]:
    fields = {"row": row, **line._asdict(), "figure": line.figure._asdict()}
    return fields | {
        "comparison": line.comparison and line.comparison._asdict(),
        "verdict": line.verdict,
    }


def _arguments() -> argparse.Namespace:
    def words(text: str) -> list[str]:
        return text.split(",")

    def size(text: str) -> int:
        return parse_size(text, "a size")

    def sizes(text: str) -> list[int]:
        return [size(word) for word in words(text)]

    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="rows:\n" + "\n".join(f"  {name:<14}{row.__doc__}" for name, row in ROWS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--only", type=words, default=list(ROWS), metavar="ROWS", help="rows, with commas")
    add("--op", type=words, help="only these operations")
    add("--sizes", type=sizes, help="only these of the rows' sizes")
    add("--effort", type=float, default=1.0, help="multiplies the time spent on each point")
    add("--largest", type=size, default=1 << 30, help="for the memory and linear rows (1G)")
    add("--mpich-python", type=Path, default=_MPICH, help="one with anycomm[mpich] installed")
    add("--no-mpich", action="store_true", help="leave MPICH out; its rows are then partial")
    add("--no-bind", action="store_true", help="don't give each of two ranks a core of its own")
    add("--variants", action="store_true", help="show the time of every variant of the peer's call")
    add("--json", type=Path, help="save every line, with its rounds")
    add("--as-rank", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.only) - set(ROWS):
        parser.error(f"there is no row {unknown.pop()}; choose from {', '.join(ROWS)}")
    if not options.effort > 0:
        parser.error("--effort must be above 0")
    wanted = {"shm", "small-object"} & set(options.only) and not options.as_rank
    if wanted and not options.no_mpich and not options.mpich_python.exists():
        parser.error(
            f"there is no {options.mpich_python}; install anycomm[mpich] in a second virtual "
            "environment and name its Python with --mpich-python, or pass --no-mpich"
        )
    return options


def main() -> int:
    options = _arguments()
    if options.as_rank:
        _be_a_rank(options.as_rank)
        return 0
    mpich = None if options.no_mpich else options.mpich_python
    bench = Bench(
        mpich, options.effort, not options.no_bind, options.op, options.sizes, options.largest
    )
    facts = describe([Place.here(0)], ("mpi", "torch-gloo", "paddle-gloo"), ())
    print(f"{facts['cores']} cores of {facts['cpu']}, {facts['system']}")
    print(", ".join(f"{name} {version}" for name, version in facts["versions"].items()), "\n")
    headings = ("anycomm", "peer", "  paired median", "95% interval", "target", "", "fastest peer")
    print(_COLUMNS.format("", *headings))
    lines, failed = [], []
    for name in options.only:
        print(f"\n{name}: {ROWS[name].__doc__}", flush=True)
        try:
            for line in ROWS[name](bench):
                lines.append((name, line))
                print(_text(line, options.variants), flush=True)
        except JobError as error:
            failed.append(name)
            print(f"  NOT MEASURED: {error}", flush=True)
    judged = [(name, line) for name, line in lines if line.goal]
    missed = [name for name, line in judged if not line.meets(line.figure.value)]
    print(f"\n{len(judged) - len(missed)} of {len(judged)} met", end="")
    for label, names in (("missed in", missed), ("not measured:", failed)):
        print(f"; {label} {', '.join(dict.fromkeys(names))}" if names else "", end="")
    print()
    if options.json:
        saved = {"environment": facts, "lines": [_saved(*line) for line in lines]}
        options.json.write_text(json.dumps(saved) + "\n")
    return 2 if failed or not lines else int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
