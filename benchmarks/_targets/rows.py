"""The targets. Each row is a function that measures, and gives lines with their goals."""

from collections.abc import Callable, Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path

from _targets import deepspeed_peer
from _targets import in_flight as bursts
from _targets import previous as checkouts
from _targets.jobs import Bench, Comparison, MissingPeerError
from _targets.lines import Goal, Line, mean_line, worst_line
from _targets.whole_set.points import cross_product, standard
from _targets.whole_set.summary import summary
from anycomm.harness.bench._sizes import size_text
from anycomm.harness.statistics import Ratio

KIB, MIB = 1 << 10, 1 << 20
SIZES = (8, KIB, 64 * KIB, MIB, 16 * MIB)
OPS = ("all_gather", "all_reduce", "pingpong")
GRID = [(op, nbytes) for op in OPS for nbytes in SIZES]
SMALL_DICT, LARGE_DICT = [("all_gather_object", 0)], [("all_gather_object", 16 * MIB)]
DEEPSPEED_SIZES = (64, 1000, 12 * KIB, 64 * KIB, 100 * KIB, 700 * KIB, MIB, 5 * MIB, 16 * MIB)
WORKS = [500, 8000]

Row = Callable[[Bench], Iterator[Line]]


def _label(pair: Comparison, prefix: str = "") -> str:
    return f"{prefix} {pair.op} {size_text(pair.nbytes) if pair.nbytes else ''}".strip()


def _faster(pair: Comparison, goal: Goal | None, prefix: str = "") -> Line:
    return Line(_label(pair, prefix), pair.speedup, "x as fast", goal, pair)


def _time(pair: Comparison, goal: Goal | None, prefix: str = "") -> Line:
    return Line(_label(pair, prefix), pair.slowdown, "x the time", goal, pair)


def _mean(pairs: Sequence[Comparison], goal: Goal, partial: bool) -> Iterator[Line]:
    if pairs:
        yield mean_line(pairs, goal)._replace(partial=partial)


def _against_the_faster(jobs: Sequence[list[Comparison]]) -> list[Comparison]:
    """One process can't hold two MPI libraries, so each is paired with shm in a job of its own."""
    return [min(pairs, key=lambda pair: pair.speedup.value) for pairs in zip(*jobs, strict=True)]


_measured: dict[tuple[str, int], Comparison] = {}


def _shm_against_open_mpi(bench: Bench, points: list[tuple[str, int]]) -> list[Comparison]:
    """Two rows share these, so each point is measured once."""
    for pair in bench.compare("shm", "mpi4py", [p for p in points if p not in _measured]):
        _measured[pair.op, pair.nbytes] = pair
    return [_measured[point] for point in points if point in _measured]


def _shm_against_both(bench: Bench, points: list[tuple[str, int]]) -> list[Comparison]:
    jobs = [_shm_against_open_mpi(bench, points)]
    if bench.mpich_python:
        jobs.append(bench.compare("shm", "mpi4py", points, python=bench.mpich_python))
    return _against_the_faster(jobs)


def _whole_set(bench: Bench, backend: str, python: Path | None = None) -> list[Comparison]:
    asked = bench.filtered or bench.forms
    points = cross_product(bench.ops, bench.forms, bench.sizes) if asked else standard()
    effort = {"seconds": 0.015 * bench.effort, "rounds": max(6, round(9 * bench.effort**0.5))}
    return bench.compare(backend, "mpi4py", points, "whole_set", python=python, **effort)


def shm_all(bench: Bench) -> Iterator[Line]:
    """shm against mpi4py on the faster of Open MPI and MPICH: the whole set"""
    jobs = [_whole_set(bench, "shm")]
    if bench.mpich_python:
        jobs.append(_whole_set(bench, "shm", bench.mpich_python))
    partial = bool(bench.filtered or bench.forms or not bench.mpich_python)
    return summary(_against_the_faster(jobs), 1.5, 0.9, partial)


def mpi_all(bench: Bench) -> Iterator[Line]:
    """mpi against mpi4py called directly: the whole set"""
    return summary(_whole_set(bench, "mpi"), 0.8, 0.5, bool(bench.filtered or bench.forms))


def _with_worst(lines: Iterator[Line], partial: bool) -> Iterator[Line]:
    seen = []
    for line in lines:
        seen.append(line)
        yield line
    if seen:
        yield worst_line(seen)._replace(partial=partial)


def deepspeed(bench: Bench) -> Iterator[Line]:
    """shm against DeepSpeed's shared-memory all_reduce, on torch tensors with one thread"""
    if find_spec("deepspeed") is None:
        raise MissingPeerError(deepspeed_peer.INSTALL)
    points = [("all_reduce", nbytes) for nbytes in bench.sizes or DEEPSPEED_SIZES if nbytes]
    job = {"array": "torch", "env": {"OMP_NUM_THREADS": "1"}}
    lines = (
        _faster(pair, (">=", 1), dtype)
        for dtype in ("float32", "bfloat16", "float16")
        for pair in bench.compare("shm", "deepspeed", points, dtype=dtype, **job)
    )
    return _with_worst(lines, bool(bench.sizes))


def in_flight(bench: Bench) -> Iterator[Line]:
    """time for each work with 8,000 in flight, against that with 500"""
    points = [(op, bursts.NBYTES) for op in bursts.OPS]
    lines = (
        _time(Comparison.of(found), ("<=", 2), f"{backend} {bench.works[1]} x")
        for backend in ("shm", "mpi")
        for found in bench.run("in_flight", backend, points, works=bench.works, rounds=bench.rounds)
    )
    return _with_worst(lines, bool(bench.ops) or bench.works != WORKS)


def previous(bench: Bench) -> Iterator[Line]:
    """each timed row's ratios to its peers, against those of the checkout given to --against"""
    assert bench.against
    lines = (
        line for row in bench.against_rows for line in checkouts.compare(bench, row, bench.against)
    )
    partial = bench.filtered or not bench.mpich_python or set(bench.against_rows) != set(COMPARED)
    return _with_worst(lines, partial)


def shm(bench: Bench) -> Iterator[Line]:
    """shm against mpi4py on the faster of Open MPI and MPICH"""
    pairs, alone = _shm_against_both(bench, GRID), not bench.mpich_python
    yield from (_faster(pair, (">=", 0.95))._replace(partial=alone) for pair in pairs)
    yield from _mean(pairs, (">=", 1.5), alone or len(pairs) < len(GRID))


def shm_openmpi(bench: Bench) -> Iterator[Line]:
    """shm against mpi4py on Open MPI: all_gather and pingpong"""
    points = [point for point in GRID if point[0] != "all_reduce"]
    pairs = _shm_against_open_mpi(bench, points)
    yield from (_faster(pair, None) for pair in pairs)
    yield from _mean(pairs, (">=", 1), len(pairs) < len(points))


def memcpy(bench: Bench) -> Iterator[Line]:
    """shm against a local copy of the output, on both ranks at once"""
    pairs = bench.compare("shm", "memcpy", [("all_gather", MIB), ("all_gather", 16 * MIB)])
    return (_time(pair, ("<=", 1.4)) for pair in pairs)


def crowded(bench: Bench) -> Iterator[Line]:
    """shm against Open MPI, with 8 ranks on 2 cores"""
    pairs = bench.compare("shm", "mpi4py", [("barrier", 0), ("all_reduce", KIB)], ranks=8)
    return (_faster(pair, (">=", 1)) for pair in pairs)


def mpi(bench: Bench) -> Iterator[Line]:
    """mpi against mpi4py called directly, with NumPy arrays"""
    for pair in bench.compare("mpi", "mpi4py", GRID):
        if pair.nbytes == 8:
            yield Line(_label(pair), pair.excess(), " us more", ("<=", 1.5), pair)
        else:
            yield _time(pair, ("<=", 1.05) if pair.nbytes >= MIB else None)


def mpi_torch(bench: Bench) -> Iterator[Line]:
    """mpi against mpi4py given the same torch tensors"""
    pairs = bench.compare("mpi", "mpi4py", [(op, 8) for op in OPS], array="torch")
    return (_faster(pair, (">=", 4)) for pair in pairs)


def torch_gloo(bench: Bench) -> Iterator[Line]:
    """torch-gloo against torch.distributed"""
    for pair in bench.compare("torch-gloo", "torch", GRID, array="torch"):
        yield _time(pair, ("<=", 1.1))
        if (pair.op, pair.nbytes) == ("all_gather", 16 * MIB):
            yield _faster(pair, (">=", 2))


def paddle_gloo(bench: Bench) -> Iterator[Line]:
    """paddle-gloo against paddle.distributed"""
    pairs = bench.compare("paddle-gloo", "paddle", GRID, array="paddle")
    return (_time(pair, ("<=", 1.1)) for pair in pairs)


def small_object(bench: Bench) -> Iterator[Line]:
    """all_gather_object of a small dict, against the library's own"""
    for pair in _shm_against_both(bench, SMALL_DICT):
        yield _faster(pair, (">", 1), "shm")._replace(partial=not bench.mpich_python)
    yield from (_time(r, ("<=", 1.5), "mpi") for r in bench.compare("mpi", "mpi4py", SMALL_DICT))
    for pair in bench.compare("torch-gloo", "torch", SMALL_DICT):
        yield _faster(pair, (">=", 1.5), "torch-gloo")


def large_object(bench: Bench) -> Iterator[Line]:
    """all_gather_object of a dict with a torch tensor, against the library's own"""
    for backend, peer, times in (
        ("shm", "mpi4py", 5),
        ("mpi", "mpi4py", 5),
        ("torch-gloo", "torch", 4),
    ):
        pairs = bench.compare(backend, peer, LARGE_DICT, array="torch")
        yield from (_faster(pair, (">=", times), backend) for pair in pairs)


def start_up(bench: Bench) -> Iterator[Line]:
    """import anycomm and init("shm"), against import numpy"""
    frameworks = set()
    for ranks in (1, 2):
        pair, imported = bench.start_up(ranks)
        frameworks |= imported
        yield Line(pair.op, pair.excess(1000), " ms more", ("<=", 100), pair)
    yield Line(
        " ".join(["frameworks imported", *frameworks]), Ratio(len(frameworks), None), "", ("<=", 0)
    )


def memory(bench: Bench) -> Iterator[Line]:
    """peak memory on the rank that needs most"""
    ops = ("all_gather", "all_reduce", "reduce_scatter", "all_to_all", "broadcast", "reduce")
    arrays = [(op, bench.largest) for op in (*ops, "gather", "scatter")]
    objects = [("all_gather_object", bench.largest // 2)]
    for backend in ("shm", "mpi", "torch-gloo", "paddle-gloo"):
        for found in bench.run("memory", backend, objects + arrays * ("gloo" not in backend)):
            what = f"{backend} {found['op']} {size_text(found['bytes'])}"
            unit, limit = ("x the result", 1.2) if "object" in what else (" MiB over buffers", 64)
            partial = bench.largest < 1024 * MIB
            yield Line(what, Ratio(found["value"], None), unit, ("<", limit), partial=partial)


def linear(bench: Bench) -> Iterator[Line]:
    """time for each byte, against that at a sixteenth of the largest size"""
    points = [(op, bench.largest // part) for op in OPS[:2] for part in (4, 1)]
    for backend in ("shm", "mpi"):
        for found in bench.run("linearity", backend, points, smallest=bench.largest // 16):
            line = _time(Comparison.of(found), ("<=", 1.25), backend)
            yield line._replace(partial=bench.largest < 1024 * MIB)


def _named(*rows: Row) -> dict[str, Row]:
    return {row.__name__.replace("_", "-"): row for row in rows}


COMPARED = _named(shm, shm_openmpi, memcpy, crowded, mpi, mpi_torch, torch_gloo, paddle_gloo)
COMPARED |= _named(small_object, large_object, start_up, linear)
"""The rows that `previous` runs in both checkouts."""
ROWS = _named(shm_all, mpi_all, deepspeed, in_flight) | COMPARED | _named(memory, previous)
