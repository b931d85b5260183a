"""What the ranks run: anycomm and a peer, timed in the same rounds on the same buffers."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import anycomm
from _targets.deepspeed_peer import DeepSpeed
from _targets.peers import Memcpy, Mpi4py, Paddle, Peer, Torch, there_and_back
from anycomm._device import CPU
from anycomm._dtypes import numpy_dtype
from anycomm.harness.bench._data import Arrays, poisoned, tiles
from anycomm.harness.bench._rounds import Effort, interleave
from anycomm.harness.bench._timing import Call, Probe, fused
from anycomm.harness.operations import reduced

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
    """`nbytes` is each rank's input."""

    def __init__(
        self, comm: Any, op: str, nbytes: int, framework: str, dtype: str, in_place: bool
    ) -> None:
        self._comm, self._op = comm, op
        self._count = max(nbytes // numpy_dtype(dtype).itemsize, 1)
        self._arrays = Arrays(framework, CPU)
        inputs = tiles(dtype, "sum", comm.size, self._count)[:, 0]
        self._given = inputs[comm.rank]
        self._wanted = inputs[comm.rank - 1] if op == "pingpong" else inputs
        if op == "all_reduce":
            self._wanted = reduced(list(inputs), "sum")
        self.x = self._arrays.of(self._given, self._count)
        in_place = in_place and op == "all_reduce"
        self.out = self.x if in_place else self._arrays.of(self._wanted, self._count)

    def ours(self) -> list[Call]:
        comm, peer = self._comm, 1 - self._comm.rank
        if self._op == "barrier":
            return [Call(comm.barrier)]
        if self._op == "pingpong":
            send, recv = Call(comm.send, (self.x, peer)), Call(comm.recv, (self.out, peer))
            return there_and_back(comm.rank, [send], [recv])
        keywords = {} if self.out is self.x else {"out": self.out}
        return [Call(getattr(comm, self._op), (self.x,), keywords)]

    def is_right(self, calls: Sequence[Call]) -> bool:
        self._arrays.fill(self.out, poisoned(self._wanted))
        self._arrays.fill(self.x, self._given)
        fused(*calls)()
        return self._op == "barrier" or not self._arrays.wrong(self.out, self._wanted, self._count)


class ObjectCase:
    """A small dict; with a torch tensor in it, unless `nbytes` is 0."""

    out = None

    def __init__(self, comm: Any, nbytes: int) -> None:
        self._comm, self._count = comm, nbytes // 4
        self.x = self._object(comm.rank)

    def _object(self, rank: int) -> dict[str, Any]:
        small = {"rank": rank, "step": 1200, "loss": 0.25 + rank, "split": "validation"}
        if not self._count:
            return small
        tile = tiles("float32", None, self._comm.size, self._count)[rank, 0]
        return small | {"tensor": Arrays("torch", CPU).of(tile, self._count)}

    def ours(self) -> list[Call]:
        return [Call(self._comm.all_gather_object, (self.x,))]

    def is_right(self, calls: Sequence[Call]) -> bool:
        got, wanted = fused(*calls)()[-1], map(self._object, range(self._comm.size))
        return all(
            a.keys() == b.keys() and all(np.array_equal(a[key], b[key]) for key in b)
            for a, b in zip(got, wanted, strict=True)
        )


def _compare_at(
    comm: Any, control: Any, peer: Peer, op: str, nbytes: int, job: dict[str, Any]
) -> dict[str, Any]:
    case: ArrayCase | ObjectCase
    if op == "all_gather_object":
        case = ObjectCase(comm, nbytes)
    else:
        case = ArrayCase(comm, op, nbytes, job["array"], job["dtype"], peer.in_place)
    variants = {OURS: case.ours(), **peer.variants(op, case.x, case.out)}
    # Calls follow each other in a batch, so that neither the clock nor the barrier's skew counts.
    batch = max(1, min(job["batch"], (256 << 10) // max(nbytes, 1)))
    units = batch * (2 if op == "pingpong" else 1)
    probes = [Probe(fused(*calls * batch), control.barrier, units) for calls in variants.values()]
    timings = interleave(control, probes, Effort(job["seconds"], job["rounds"]))
    for name, calls in variants.items():
        if not case.is_right(calls):
            raise RuntimeError(f"{op} of {nbytes} bytes gave a wrong result, through {name}")
    times = {name: timing.rounds_us for name, timing in zip(variants, timings, strict=True)}
    return {
        "op": op,
        "bytes": nbytes,
        "peer": peer.name,
        "ours": times.pop(OURS),
        "variants": times,
    }


def compare(job: dict[str, Any]) -> Iterator[dict[str, Any]]:
    with anycomm.init("shm") as control, anycomm.init(job["backend"]) as comm:
        peer = PEERS[job["peer"]](comm, job["folder"])
        for op, nbytes in job["points"]:
            yield _compare_at(comm, control, peer, op, nbytes, job)
        peer.close()
