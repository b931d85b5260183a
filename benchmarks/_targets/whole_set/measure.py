"""What the ranks run for the whole set."""

from collections.abc import Iterator
from typing import Any

import anycomm
from _targets.peers import Mpi4py
from _targets.whole_set.points import KIB, MIB, Point, form_text
from _targets.whole_set.source import Scope
from _targets.whole_set.steps import OURS, Step
from anycomm.harness.bench._rounds import Effort, interleave
from anycomm.harness.bench._timing import Probe

_TRIAL = Effort(0, rounds=3, iters=3, warmup=0)
_HOPELESS = 2
"""A variant whose best trial takes this many times the fastest one's is not timed further."""


def _contenders(control: Any, probes: dict[str, Probe]) -> dict[str, Probe]:
    """anycomm, and the variants that may be mpi4py's fastest."""
    variants = [side for side in probes if side != OURS]
    if len(variants) == 1:
        return probes
    trials = interleave(control, [probes[side] for side in variants], _TRIAL)
    best = {side: min(trial.rounds_us) for side, trial in zip(variants, trials, strict=True)}
    limit = _HOPELESS * min(best.values())
    return {side: probe for side, probe in probes.items() if side == OURS or best[side] <= limit}


def time_point(
    comm: Any, control: Any, world: Any, point: Point, effort: Effort, most_calls: int
) -> dict[str, list[float]]:
    """Each side's microseconds for one step, round by round. Raises if a result is wrong."""
    with Scope(comm, world) as scope:
        step = Step(scope, point)
        # Steps follow each other, so that neither the clock nor the barrier's skew counts.
        calls = (
            1 if point.op == "split_close" else min(most_calls, 256 * KIB // (point.nbytes or 1))
        )
        batch = max(1, calls // step.calls)
        probes = {
            side: Probe(step.repeated(side, batch), control.barrier, batch) for side in step.sides
        }
        if point.nbytes >= MIB:  # below this, timing every variant costs little
            probes = _contenders(control, probes)
        timings = interleave(control, list(probes.values()), effort)
        for side in probes:
            if not all(control.all_gather_object(step.is_right(side))):
                what = f"{point.op} ({form_text(point.op, point.form)}) of {point.nbytes} bytes"
                raise RuntimeError(f"{what} gave a wrong result, through {side}")
    return {side: timing.rounds_us for side, timing in zip(probes, timings, strict=True)}


def against_mpi4py(comm: Any, control: Any, job: dict[str, Any]) -> Iterator[dict[str, Any]]:
    effort, peer = Effort(job["seconds"], job["rounds"]), Mpi4py(comm, job["folder"])
    for op, nbytes, form in job["points"]:
        point = Point(op, nbytes, tuple(form))
        times = time_point(comm, control, peer.world, point, effort, job["batch"])
        found = {"op": op, "bytes": nbytes, "form": form, "peer": peer.name}
        yield found | {"ours": times.pop(OURS), "variants": times}


def compare(job: dict[str, Any]) -> Iterator[dict[str, Any]]:
    with anycomm.init("shm") as control, anycomm.init(job["backend"]) as comm:
        yield from against_mpi4py(comm, control, job)
