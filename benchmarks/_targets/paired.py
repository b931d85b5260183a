"""What the ranks run: anycomm and a peer, timed in the same rounds on the same buffers."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import anycomm
from _targets.deepspeed_peer import DeepSpeed
from _targets.peers import Memcpy, Mpi4py, Paddle, Peer, Torch, Variants, there_and_back
from anycomm._device import CPU
from anycomm._dtypes import numpy_dtype
from anycomm.harness.bench._data import Arrays, poisoned, tiles
from anycomm.harness.bench._rounds import Effort, interleave
from anycomm.harness.bench._timing import Call, Probe, fused
from anycomm.harness.operations import OPERATIONS, Where

OURS = "anycomm"
PEERS = {
    "memcpy": Memcpy,
    "mpi4py": Mpi4py,
    "torch": Torch,
    "paddle": Paddle,
    "deepspeed": DeepSpeed,
}


def bind(rank: int, size: int) -> None:
    """Take a physical core each, as mpirun does; or else a hardware thread each."""
    threads = sorted(os.sched_getaffinity(0))
    cores: dict[str, int] = {}
    for thread in threads:
        file = Path(f"/sys/devices/system/cpu/cpu{thread}/topology/thread_siblings_list")
        cores.setdefault(file.read_text() if file.exists() else str(thread), thread)
    choices = list(cores.values()) if len(cores) >= size else threads
    os.sched_setaffinity(0, {choices[rank % len(choices)]})


class ArrayCase:
    """`nbytes` is each rank's input. The root is rank 0."""

    def __init__(
        self, comm: Any, op: str, nbytes: int, framework: str, dtype: str, in_place: bool
    ) -> None:
        self._op, self._arrays = op, Arrays(framework, CPU)
        operation = OPERATIONS["sendrecv" if op in ("pingpong", "barrier") else op]
        rows = comm.size if operation.stacked_input else 1
        self._count = max(nbytes // numpy_dtype(dtype).itemsize // rows, 1)
        inputs = tiles(dtype, "sum", comm.size, self._count)
        inputs = inputs if operation.stacked_input else inputs[:, 0]
        self._given = inputs[comm.rank]
        self._wanted = operation.expected(list(inputs), Where(comm.rank, comm.size))
        self.x = self.out = self._arrays.of(self._given, self._count)
        in_place = operation.in_place or (in_place and op == "all_reduce")
        if self._wanted is not None and not in_place:
            self.out = self._arrays.of(self._wanted, self._count)

    def calls(self, comm: Any) -> list[Call]:
        if self._op == "barrier":
            return [Call(comm.barrier)]
        if self._op == "pingpong":
            peer = 1 - comm.rank
            send, recv = Call(comm.send, (self.x, peer)), Call(comm.recv, (self.out, peer))
            return there_and_back(comm.rank, [send], [recv])
        keywords = {} if self.out is self.x else {"out": self.out}
        return [Call(getattr(comm, self._op), (self.x,), keywords)]

    def is_right(self, calls: Sequence[Call]) -> bool:
        wanted = self._given if self._wanted is None else self._wanted
        self._arrays.fill(self.out, poisoned(wanted))
        self._arrays.fill(self.x, self._given)
        fused(*calls)()
        return self._op == "barrier" or not self._arrays.wrong(self.out, wanted, self._count)


class ObjectCase:
    """A small dict; with an array in it, unless `nbytes` is 0. The root is rank 0."""

    out = None

    def __init__(self, comm: Any, op: str, nbytes: int, framework: str) -> None:
        self._op, self._size, self._count = op, comm.size, nbytes // 4
        self._arrays = Arrays(framework, CPU)
        self.x = self._object(comm.rank)

    def _object(self, rank: int) -> dict[str, Any]:
        small = {"rank": rank, "step": 1200, "loss": 0.25 + rank, "split": "validation"}
        if not self._count:
            return small
        tile = tiles("float32", None, self._size, self._count)[rank, 0]
        return small | {"tensor": self._arrays.of(tile, self._count)}

    def calls(self, comm: Any) -> list[Call]:
        return [Call(getattr(comm, self._op), (self.x,))]

    def is_right(self, calls: Sequence[Call]) -> bool:
        got, sources = fused(*calls)()[-1], range(self._size)
        if self._op == "broadcast_object":
            got, sources = [got], range(1)
        return all(
            a.keys() == b.keys() and all(np.array_equal(a[key], b[key]) for key in b)
            for a, b in zip(got, map(self._object, sources), strict=True)
        )


class UnevenCase:
    """An all_gather_v in which each rank has one element more than the rank before it."""

    out = None

    def __init__(self, comm: Any, nbytes: int, framework: str) -> None:
        self._arrays = Arrays(framework, CPU)
        counts = [max(nbytes // 4, 1) + rank for rank in range(comm.size)]
        self._wanted = [
            (tiles("float32", None, comm.size, n)[r, 0], n) for r, n in enumerate(counts)
        ]
        self.x = self._arrays.of(*self._wanted[comm.rank])

    def calls(self, comm: Any) -> list[Call]:
        return [Call(comm.all_gather_v, (self.x,))]

    def is_right(self, calls: Sequence[Call]) -> bool:
        parts = zip(fused(*calls)()[-1], self._wanted, strict=True)
        return not any(self._arrays.wrong(part, *wanted) for part, wanted in parts)


Case = ArrayCase | ObjectCase | UnevenCase


def case_of(comm: Any, op: str, nbytes: int, job: dict[str, Any], in_place: bool = False) -> Case:
    if op.endswith("_object"):
        return ObjectCase(comm, op, nbytes, job["array"])
    if op == "all_gather_v":
        return UnevenCase(comm, nbytes, job["array"])
    return ArrayCase(comm, op, nbytes, job["array"], job["dtype"], in_place)


def validate(case: Case, variants: Variants, op: str, nbytes: int) -> None:
    for name, calls in variants.items():
        if not case.is_right(calls):
            raise RuntimeError(f"{op} of {nbytes} bytes gave a wrong result, through {name}")


def time_variants(
    control: Any, case: Case, variants: Variants, op: str, nbytes: int, job: dict[str, Any]
) -> dict[str, Any]:
    """`variants` has `OURS` and the peer's ways. Raises if a result is wrong."""
    # Calls follow each other in a batch, so that neither the clock nor the barrier's skew counts.
    batch = max(1, min(job["batch"], (256 << 10) // max(nbytes, 1)))
    units = batch * (2 if op == "pingpong" else 1)
    probes = [Probe(fused(*calls * batch), control.barrier, units) for calls in variants.values()]
    timings = interleave(control, probes, Effort(job["seconds"], job["rounds"]))
    validate(case, variants, op, nbytes)
    times = {name: timing.rounds_us for name, timing in zip(variants, timings, strict=True)}
    return {"op": op, "bytes": nbytes, "ours": times.pop(OURS), "variants": times}


def against(peer: Peer, comm: Any, control: Any, job: dict[str, Any]) -> Iterator[dict[str, Any]]:
    for op, nbytes in job["points"]:
        case = case_of(comm, op, nbytes, job, peer.in_place)
        variants = {OURS: case.calls(comm), **peer.variants(op, case.x, case.out)}
        yield time_variants(control, case, variants, op, nbytes, job) | {"peer": peer.name}
    peer.close()


def compare(job: dict[str, Any]) -> Iterator[dict[str, Any]]:
    with anycomm.init("shm") as control, anycomm.init(job["backend"]) as comm:
        yield from against(PEERS[job["peer"]](comm, job["folder"]), comm, control, job)
