"""What the ranks run for the large messages: peak memory, and time against size."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import anycomm
from anycomm._device import CPU
from anycomm.harness.bench._collectives import Collective
from anycomm.harness.bench._data import Arrays, tiles
from anycomm.harness.bench._memory import _field
from anycomm.harness.bench._rounds import Effort, interleave
from anycomm.harness.bench._task import Spec, Workload
from anycomm.harness.bench._timing import Action, Probe, fused
from anycomm.harness.operations import OPERATIONS

_NUMPY = Arrays("numpy", CPU)
_STATUS = Path("/proc/self/status")


def _task(comm: Any, op: str, nbytes: int) -> Collective:
    """`nbytes` is the largest buffer."""
    row = OPERATIONS[op]
    work = Workload(op, "float32", "sum" if row.reduces else None, in_place=row.in_place)
    task = Collective(
        Spec(work, nbytes // 4 // row.blocks(comm.size), comm.rank, comm.size, _NUMPY)
    )
    task.reset()
    return task


def _require(right: bool, op: str) -> None:
    if not right:
        raise RuntimeError(f"{op} gave a wrong result")


def _peak(action: Action) -> tuple[int, Any]:
    """The most resident memory during the action, shared pages included, and its result."""
    with contextlib.suppress(OSError):  # without the reset, the peak can only be too high
        Path("/proc/self/clear_refs").write_text("5")
    returned = action()
    return _field(_STATUS, "VmHWM"), returned


def memory(job: dict[str, Any]) -> Iterator[dict[str, Any]]:
    with anycomm.init(job["backend"]) as comm:
        _task(comm, "all_gather", 1 << 10)  # the data's own imports are not the collective's
        # Once, so that scratch which one operation keeps still counts against the next.
        idle = _field(_STATUS, "VmRSS")
        for op, nbytes in job["points"]:
            if op == "all_gather_object":
                share = _objects(comm, nbytes)
                yield {"op": op, "bytes": nbytes, "value": max(comm.all_gather_object(share))}
                continue
            task = _task(comm, op, nbytes)
            held = sum({id(a): a.nbytes for a in (task.x, task.out) if a is not None}.values())
            beyond = (_peak(fused(*task.calls(comm)))[0] - idle - held) / 2**20
            _require(not task.wrong(()), op)
            del task
            yield {"op": op, "bytes": nbytes, "value": max(comm.all_gather_object(beyond))}


def _objects(comm: Any, nbytes: int) -> float:
    """The memory that gathering takes, over the size of its result."""
    count = nbytes // 4 // comm.size
    inputs = tiles("float32", None, comm.size, count)[:, 0]
    mine = {"data": _NUMPY.of(inputs[comm.rank], count)}
    before = _field(_STATUS, "VmRSS")
    peak, items = _peak(lambda: comm.all_gather_object(mine))
    for item, tile in zip(items, inputs, strict=True):
        _require(not _NUMPY.wrong(item["data"], tile, count), "all_gather_object")
    return (peak - before) / nbytes


def linearity(job: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Each size's time against the smallest's, scaled to the same bytes."""
    with anycomm.init(job["backend"]) as comm:
        for op in dict.fromkeys(op for op, _ in job["points"]):
            sizes = [job["smallest"], *(nbytes for name, nbytes in job["points"] if name == op)]
            tasks = [_task(comm, op, nbytes) for nbytes in sizes]
            probes = [Probe(fused(*task.calls(comm)), comm.barrier) for task in tasks]
            small, *rest = interleave(comm, probes, Effort(0, 6, iters=6, warmup=1))
            _require(not any(task.wrong(()) for task in tasks), op)
            del tasks, probes
            for nbytes, timing in zip(sizes[1:], rest, strict=True):
                scaled = (np.array(small.rounds_us) * nbytes / sizes[0]).tolist()
                point = {
                    "op": op,
                    "bytes": nbytes,
                    "peer": "the smallest",
                    "ours": timing.rounds_us,
                }
                yield point | {"variants": {"scaled": scaled}}
