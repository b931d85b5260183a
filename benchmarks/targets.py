"""Measures anycomm's speed and memory targets against the libraries called directly.

    python benchmarks/targets.py                      # every row, in about ten minutes
    python benchmarks/targets.py --only shm --op pingpong --sizes 8,1K
    python benchmarks/targets.py --only shm-all --op gather --form async+strided,plain --points
    python benchmarks/targets.py --only previous --against ../older --against-rows shm,mpi

shm-all and mpi-all measure a fixed subset of the whole set. Given --op, --form or --sizes, they
measure every point that those allow. _targets/whole_set/points.py defines the forms.

Exit status: 0 if every target was met, 1 if one was missed, 2 if a measurement failed.
"""

import argparse
import json
import os
import sys
from pathlib import Path
from typing import Any

from _targets import in_flight, large, paired, report
from _targets.arguments import counts, refuse_unknown, size, sizes, words
from _targets.jobs import Bench, JobError, MissingPeerError
from _targets.rows import COMPARED, ROWS, WORKS
from _targets.whole_set import measure
from _targets.whole_set.points import AXES, OPTIONS

from anycomm._launch.detect import detect
from anycomm.harness.bench._environment import Placement, describe

_PROGRAMS = {
    "paired": paired.compare,
    "whole_set": measure.compare,
    "in_flight": in_flight.compare,
    "memory": large.memory,
    "linearity": large.linearity,
}
_MPICH = Path(__file__).absolute().parent.parent / ".venv-mpich/bin/python"


def _be_a_rank(job: dict[str, Any]) -> None:
    launch = detect()
    if job["cores"]:
        os.sched_setaffinity(0, job["cores"])
    elif job["bind"]:
        paired.bind(launch.rank, launch.size)
    found = list(_PROGRAMS[job["program"]](job))
    if launch.rank == 0:
        Path(job["folder"], "found.json").write_text(json.dumps(found))


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="rows:\n" + "\n".join(f"  {name:<14}{row.__doc__}" for name, row in ROWS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--only", type=words, metavar="ROWS", help="rows, with commas")
    add("--op", type=words, help="only these operations")
    add("--form", type=words, help=f"plain, or any of these joined by +: {', '.join(OPTIONS)}")
    add("--sizes", type=sizes, help="only these sizes; 0 is the calls with no array")
    add("--works", type=counts, default=WORKS, metavar="FEW,MANY", help="for in-flight (500,8000)")
    add("--against", type=Path, metavar="CHECKOUT", help="a built checkout, for the row previous")
    add("--against-rows", type=words, default=list(COMPARED), metavar="ROWS", help="only these")
    add("--effort", type=float, default=1.0, help="multiplies the time spent on each point")
    add("--largest", type=size, default=1 << 30, help="for the memory and linear rows (1G)")
    add("--mpich-python", type=Path, default=_MPICH, help="one with anycomm[mpich] installed")
    add("--no-mpich", action="store_true", help="leave MPICH out; its rows are then partial")
    add("--no-bind", action="store_true", help="don't give each of two ranks a core of its own")
    add("--variants", action="store_true", help="show the time of every variant of the peer's call")
    add("--points", action="store_true", help="show every point of the whole set")
    add("--json", type=Path, help="save every line, with its rounds")
    add("--as-rank", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    options.only = options.only or [name for name in ROWS if name != "previous"]
    if options.against and "previous" not in options.only:
        options.only.append("previous")
    asked_options = {name for form in options.form or () for name in form.split("+")}
    refuse_unknown(parser, "row", options.only, ROWS)
    refuse_unknown(parser, "row to compare called", options.against_rows, COMPARED)
    refuse_unknown(parser, "operation", options.op or (), dict.fromkeys([*AXES, *in_flight.OPS]))
    refuse_unknown(parser, "form", asked_options, ("plain", *OPTIONS))
    if "previous" in options.only and not options.against:
        parser.error("the row previous needs --against CHECKOUT")
    if options.against and not (options.against / "benchmarks/targets.py").exists():
        parser.error(f"{options.against} is not a checkout: it has no benchmarks/targets.py")
    if len(options.works) != 2 or not 0 < options.works[0] < options.works[1]:
        parser.error("--works takes two counts, the smaller first, such as 500,8000")
    if not options.effort > 0:
        parser.error("--effort must be above 0")
    rows = {*options.only, *(options.against_rows if options.against else ())}
    wanted = {"shm", "shm-all", "small-object"} & rows and not options.as_rank
    if wanted and not options.no_mpich and not options.mpich_python.exists():
        parser.error(
            f"there is no {options.mpich_python}; install anycomm[mpich] in a second virtual "
            "environment and name its Python with --mpich-python, or pass --no-mpich"
        )
    return options


def main() -> int:
    options = _arguments()
    if options.as_rank:
        _be_a_rank(json.loads(options.as_rank.read_text()))
        return 0
    bench = Bench(
        mpich_python=None if options.no_mpich else options.mpich_python,
        effort=options.effort,
        bind=not options.no_bind,
        ops=options.op,
        sizes=options.sizes,
        largest=options.largest,
        forms=options.form,
        works=options.works,
        against=options.against and options.against.absolute(),
        against_rows=options.against_rows,
    )
    facts = describe([Placement.here(0)], ("mpi", "torch-gloo", "paddle-gloo"), ())
    print(report.machine(facts), "\n")
    print(report.HEADINGS)
    lines, failed = [], []
    for name in options.only:
        print(f"\n{name}: {ROWS[name].__doc__}", flush=True)
        try:
            for line in ROWS[name](bench):
                lines.append((name, line))
                if options.points or not (line.detail and line.met):
                    print(report.text(line, options.variants), flush=True)
        except JobError as error:
            if not isinstance(error, MissingPeerError):
                failed.append(name)
            print(f"  NOT MEASURED: {error}", flush=True)
    if table := report.closing_table(lines, options.only):
        print(f"\n{table}")
    judged = [(name, line) for name, line in lines if line.goal]
    missed = [name for name, line in judged if not line.met]
    print(f"\n{len(judged) - len(missed)} of {len(judged)} met", end="")
    for label, names in (("missed in", missed), ("not measured:", failed)):
        print(f"; {label} {', '.join(dict.fromkeys(names))}" if names else "", end="")
    print()
    if options.json:
        saved = {"environment": facts, "lines": [report.saved(*line) for line in lines]}
        options.json.write_text(json.dumps(saved) + "\n")
    return 2 if failed or not lines else int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
