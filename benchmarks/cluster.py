"""Measures anycomm's targets between hosts, which are network namespaces. It needs root.

    python benchmarks/cluster.py                      # every row on both links
    python benchmarks/cluster.py --only mpi --link free --op barrier,all_reduce --sizes 0,8,64K
    python benchmarks/cluster.py --only bytes --backend mpi
    python benchmarks/cluster.py --only levels --backend torch-gloo --places 0,1,2,0,1 --points

The sides of a ratio are timed by turns in one job, on the same arrays, and both sides' results are
validated. The peer's time is that of its fastest way to make the call. A size is the bytes of one
rank's input. The output is Markdown.

Exit status: 0 if every target was met, 1 if one was missed, 2 if a measurement failed.
"""

import argparse
import json
import sys
from pathlib import Path

sys.path.insert(1, str(Path(__file__).resolve().parents[1] / "tests"))

from _cluster import tables
from _cluster.network import RATES, Network
from _cluster.rows import BACKENDS, ROWS, TWO_BY_THREE, Choice
from _targets import report
from _targets.arguments import counts, refuse_unknown, sizes, words
from _targets.jobs import JobError
from _targets.whole_set.points import AXES, OPTIONS

from anycomm.harness.bench._environment import Placement, describe
from hosts import NAMES


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="rows:\n" + "\n".join(f"  {name:<12}{row.__doc__}" for name, row in ROWS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--only", type=words, default=list(ROWS), metavar="ROWS", help="rows, with commas")
    add("--link", type=words, default=list(RATES), help="free, 1gbit or both")
    add("--op", type=words, help="only these operations")
    add("--sizes", type=sizes, help="these sizes instead; 0 is the calls with no array")
    add("--form", type=words, help="for the row mpi, as in targets.py (plain)")
    add("--backend", type=words, help="for the rows bytes (all three) and levels (mpi)")
    add("--places", type=counts, default=TWO_BY_THREE, help="each rank's host, for levels")
    add("--effort", type=float, default=1.0, help="multiplies the time spent on each point")
    add("--points", action="store_true", help="show the times of every point")
    add("--json", type=Path, help="save every line, with its rounds")
    options = parser.parse_args()
    forms = {name for form in options.form or () for name in form.split("+")}
    refuse_unknown(parser, "row", options.only, ROWS)
    refuse_unknown(parser, "link", options.link, RATES)
    refuse_unknown(parser, "operation", options.op or (), AXES)
    refuse_unknown(parser, "form", forms, ("plain", *OPTIONS))
    refuse_unknown(parser, "backend", options.backend or (), BACKENDS)
    used = sorted(set(options.places))
    if used != list(range(len(used))) or not 2 <= len(used) <= len(NAMES):
        parser.error(f"--places numbers 2 to {len(NAMES)} hosts from 0, such as 0,1,2,0,1")
    if not options.effort > 0:
        parser.error("--effort must be above 0")
    return options


def main() -> int:
    options = _arguments()
    choice = Choice(
        options.op, options.sizes, options.form, options.backend, options.places, options.points
    )
    facts = describe([Placement.here(0)], BACKENDS, ())
    print(report.machine(facts))
    lines, failed = [], []
    for name in options.only:
        for link in options.link:
            print(f"\n## {name}, {link} link: {ROWS[name].__doc__}", flush=True)
            try:
                for found in ROWS[name](Network(link, options.effort), choice):
                    if isinstance(found, str):
                        print(f"\n{found}", flush=True)
                    else:
                        lines.append((name, link, found))
            except JobError as error:
                failed.append(f"{name} ({link})")
                print(f"\nNOT MEASURED: {error}", flush=True)
    if headlines := [each for each in lines if each[2].headline]:
        print(f"\n## Targets\n\n{tables.targets(headlines)}")
    if failed or not lines:
        print(f"\nNot measured: {', '.join(failed) or 'these rows have no such point'}")
    if options.json:
        saved = [report.saved(name, line) | {"link": link} for name, link, line in lines]
        options.json.write_text(json.dumps({"environment": facts, "lines": saved}) + "\n")
    return 2 if failed or not lines else int(not all(line.met for _, _, line in lines))


if __name__ == "__main__":
    sys.exit(main())
