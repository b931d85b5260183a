"""The rows. Each measures on one link, and gives text to print and lines with their goals."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from _targets.jobs import Comparison
from _targets.lines import Goal, Line, mean_line, worst_line
from _targets.whole_set.points import AXES, MIB, SIZES, cross_product, form_text
from _targets.whole_set.summary import label

from _cluster import tables
from _cluster.network import Network
from anycomm.harness.bench._sizes import size_text
from anycomm.harness.statistics import Ratio

BACKENDS = ("mpi", "torch-gloo", "paddle-gloo")
TWO_BY_THREE = (0, 0, 0, 1, 1, 1)
LEAST = {
    "all_reduce": (1, 1),
    "reduce": (0, 1),
    "broadcast": (1, 0),
    "all_gather": (3, 3),
    "reduce_scatter": (0.5, 0.5),
    "broadcast_object": (1, 0),
    "all_gather_object": (3, 3),
    "all_gather_v": (3, 3),
}
"""What must leave the root's host and the other, in units of one rank's input."""
_LEAST_TEXT = """\
The least is the data that one host has and the other needs, sent once, with no headers. If each
rank's input is n bytes, that is n from each host for all_reduce (its sum), n from one host for
reduce and the broadcasts, 3n from each for the all_gathers, and n/2 from each for reduce_scatter
(its sum of the other host's rows). Sent is the interfaces' counters. A ratio is the worse of that
for both hosts together, and that for one host which has something to send."""
_TORCH_GOALS = {"all_reduce": 1.4, "all_gather": 1.4, "broadcast": 2.5}
_WORST_SHOWN = 8

Found = Iterator[str | Line]


@dataclass(frozen=True)
class Choice:
    """What the command line selects. None leaves a row its default."""

    ops: list[str] | None
    sizes: list[int] | None
    forms: list[str] | None
    backends: list[str] | None
    places: Sequence[int]
    every_point: bool

    def points(self, ops: Sequence[str], sizes: Sequence[int]) -> list[tuple[str, int]]:
        chosen = [op for op in ops if op in (self.ops or ops)]
        sized = [nbytes for nbytes in self.sizes or sizes if nbytes]
        sizeless = [0] if 0 in (self.sizes or [0]) else []
        return [(op, n) for op in chosen for n in (sizeless if op == "barrier" else sized)]

    @property
    def partial(self) -> bool:
        return bool(self.ops or self.sizes)


def _name(op: str, nbytes: int) -> str:
    return f"{op} {size_text(nbytes)}" if nbytes else op


def _faster(what: str, pair: Comparison, goal: Goal | None = None) -> Line:
    return Line(what, pair.speedup, "x", goal, pair, detail=True)


def mpi(network: Network, choice: Choice) -> Found:
    """mpi's speed as a multiple of mpi4py's, on 2 hosts of 1 rank"""
    ops = choice.ops or [op for op in AXES if op not in ("gather_scatter", "split_close")]
    points = cross_product(ops, choice.forms, choice.sizes)
    if not choice.forms:
        points = [p for p in points if form_text(p.op, p.form) in ("plain", "dict")]
    found = network.run("mpi4py", "mpi", (0, 1), points, batch=32, seconds=0.03)
    if not (pairs := [Comparison.of(record) for record in found]):
        return
    cells = {}
    for pair in pairs:
        form = form_text(pair.op, pair.form)
        name = pair.op if form in ("plain", "dict") else f"{pair.op} {form}"
        cells[name, pair.nbytes] = f"{pair.speedup.value:.2f}"
    yield tables.by_size(cells)
    lines = [_faster(label(pair), pair, (">=", 0.65)) for pair in pairs]
    yield from lines
    worst = sorted(lines, key=lambda line: line.figure.value)
    shown = max(_WORST_SHOWN, sum(not line.met for line in lines))
    yield "Every point:" if choice.every_point else "The worst points:"
    yield tables.timings(lines if choice.every_point else worst[:shown])
    partial = choice.partial or bool(choice.forms)
    yield mean_line(pairs, (">=", 0.85))._replace(unit="x", partial=partial, headline=True)
    yield worst_line(lines)._replace(partial=partial)
    # mpi4py is at its best on these, so the others must not hide them.
    if fixed := [pair for pair in pairs if not pair.op.endswith(("_object", "_v"))]:
        what = f"geometric mean of {len(fixed)}, without object and uneven calls"
        yield mean_line(fixed, None)._replace(what=what, unit="x", headline=True)


def _excess(sent: Sequence[float], least: Sequence[float]) -> float:
    each = [done / needed for done, needed in zip(sent, least, strict=True) if needed]
    return max(sum(sent) / sum(least), *each)


def traffic(network: Network, choice: Choice) -> Found:
    """bytes that leave a host as a multiple of the least possible, on 2 hosts of 3 ranks"""
    points, rows, headlines = choice.points([*LEAST], [2 * MIB]), [], []
    for backend in choice.backends or BACKENDS:
        lines = []
        for record in network.run("traffic", backend, TWO_BY_THREE, points):
            least = [share * record["bytes"] for share in LEAST[record["op"]]]
            on, off = ((record[side][0], record[side][-1]) for side in ("on", "off"))
            what = f"{backend} {_name(record['op'], record['bytes'])}"
            goal = ("<=", 1.15) if record["bytes"] >= 2 * MIB else None
            lines.append(Line(what, Ratio(_excess(on, least), None), "x", goal, detail=True))
            amounts = (" + ".join(f"{n / MIB:.2f}" for n in each) for each in (least, on))
            rows.append([what, *amounts, *(f"{_excess(each, least):.2f}" for each in (on, off))])
        yield from lines
        if judged := [line for line in lines if line.goal]:
            headlines.append(worst_line(judged)._replace(partial=choice.partial))
    if rows:
        yield tables.table(["", "least, MiB", "sent, MiB", "ratio", "with two levels off"], rows)
        yield _LEAST_TEXT
        yield from headlines


def torch_gloo(network: Network, choice: Choice) -> Found:
    """torch-gloo's speed as a multiple of torch.distributed's on Gloo, on 2 hosts of 3 ranks"""
    points, lines = choice.points([*_TORCH_GOALS], [16 * MIB]), []
    for record in network.run(
        "torch", "torch-gloo", TWO_BY_THREE, points, array="torch", seconds=1
    ):
        pair = Comparison.of(record)
        judged = network.link == "1gbit" and pair.nbytes == 16 * MIB
        goal = (">=", _TORCH_GOALS[pair.op]) if judged else None
        lines.append(_faster(_name(pair.op, pair.nbytes), pair, goal)._replace(headline=True))
    if lines:
        yield tables.timings(lines)
        yield from lines


def levels(network: Network, choice: Choice) -> Found:
    """speed with two levels on as a multiple of that with them off; it has no target"""
    points = choice.points(["barrier", *LEAST], [nbytes for nbytes in SIZES if nbytes != 40])
    for backend in choice.backends or BACKENDS[:1]:
        cells, lines = {}, []
        for record in network.run("levels", backend, choice.places, points):
            pair, flat = Comparison.of(record), record["path"] != "two-level"
            cells[pair.op, pair.nbytes] = f"{pair.speedup.value:.2f}{' (flat)' * flat}"
            lines.append(_faster(f"{backend} {_name(pair.op, pair.nbytes)}", pair))
        if lines:
            places = ",".join(map(str, choice.places))
            yield f"{backend}, ranks on hosts {places}. (flat): the call chose one level anyway."
            yield tables.by_size(cells)
            yield from [tables.timings(lines)] * choice.every_point
            yield from lines


ROWS = {"mpi": mpi, "bytes": traffic, "torch-gloo": torch_gloo, "levels": levels}
