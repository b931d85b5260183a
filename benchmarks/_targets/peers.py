"""Each library's own calls, in every variant that someone who knows it well might choose.

A variant is a list of calls, made in turn. `x` and `out` are preallocated.
"""

import os
import socket
from collections.abc import Sequence
from typing import Any

import numpy as np

from anycomm.harness.bench._timing import Call

Variants = dict[str, list[Call]]


def there_and_back(rank: int, send: Sequence[Call], recv: Sequence[Call]) -> list[Call]:
    return [*send, *recv] if rank == 0 else [*recv, *send]


class Peer:
    name: str
    in_place = False
    """Its all_reduce has no separate output, so anycomm's is called without one too."""

    def variants(self, op: str, x: Any, out: Any) -> Variants:
        raise NotImplementedError

    def close(self) -> None:
        pass


class Memcpy(Peer):
    name = "memcpy"

    def __init__(self, comm: Any, folder: str) -> None:
        self._comm = comm

    def variants(self, op: str, x: Any, out: Any) -> Variants:
        return {"numpy.copyto": [Call(np.copyto, (out, self._comm.all_gather(x)))]}


class Mpi4py(Peer):
    def __init__(self, comm: Any, folder: str) -> None:
        import mpi4py

        # Without locks, unless anycomm's own backend has already started the library.
        mpi4py.rc.thread_level = "single"
        from mpi4py import MPI

        self._mpi, self.world = MPI, MPI.COMM_WORLD.Dup()
        if self.world.size != comm.size:
            raise RuntimeError("mpi4py's library is not the one that mpirun belongs to")
        vendor, version = MPI.get_vendor()
        self.name = f"{vendor} {'.'.join(map(str, version))}"

    def variants(self, op: str, x: Any, out: Any) -> Variants:
        comm, mpi = self.world, self._mpi
        if op == "barrier":
            return {"plain": [Call(comm.Barrier)], "persistent": _run(comm.Barrier_init())}
        if op == "all_gather_object":
            from mpi4py.util import pkl5

            found = {"allgather": [Call(comm.allgather, (x,))]}
            if "tensor" not in x:  # the large case's target names `allgather` alone
                found["pkl5"] = [Call(pkl5.Intracomm(comm).allgather, (x,))]
            return found
        found = {"plain": self._blocking(op, x, out)}
        if isinstance(x, np.ndarray):  # other frameworks' tensors are to be given as they are
            x, out = ([mpi.buffer(array), mpi.FLOAT] for array in (x, out))
            found |= {"typed": self._blocking(op, x, out), "persistent": self._held(op, x, out)}
        return found

    def _blocking(self, op: str, x: Any, out: Any) -> list[Call]:
        comm, peer = self.world, 1 - self.world.rank
        if op == "pingpong":
            send, recv = Call(comm.Send, (x, peer)), Call(comm.Recv, (out, peer))
            return there_and_back(comm.rank, [send], [recv])
        return [Call(comm.Allgather if op == "all_gather" else comm.Allreduce, (x, out))]

    def _held(self, op: str, x: Any, out: Any) -> list[Call]:
        comm, peer = self.world, 1 - self.world.rank
        if op == "pingpong":
            send, recv = comm.Send_init(x, peer), comm.Recv_init(out, peer)
            return there_and_back(comm.rank, _run(send), _run(recv))
        return _run((comm.Allgather_init if op == "all_gather" else comm.Allreduce_init)(x, out))


def _run(request: Any) -> list[Call]:
    return [Call(request.Start), Call(request.Wait)]


class _Framework(Peer):
    """torch.distributed and paddle.distributed agree on these calls."""

    in_place = True
    dist: Any

    def gathers(self, x: Any, out: Any) -> Variants:
        raise NotImplementedError

    def variants(self, op: str, x: Any, out: Any) -> Variants:
        dist, rank = self.dist, self.dist.get_rank()
        if op == "all_gather":
            return self.gathers(x, out)
        if op == "all_reduce":
            return {"all_reduce": [Call(dist.all_reduce, (x,))]}
        if op == "broadcast":
            return {"broadcast": [Call(dist.broadcast, (x, 0))]}
        send, recv = Call(dist.send, (x, 1 - rank)), Call(dist.recv, (out, 1 - rank))
        return {"send, recv": there_and_back(rank, [send], [recv])}


class Torch(_Framework):
    name = "torch.distributed"

    def __init__(self, comm: Any, folder: str) -> None:
        import torch.distributed as dist

        self.dist = dist
        store = dist.FileStore(f"{folder}/store", comm.size)
        dist.init_process_group("gloo", store=store, rank=comm.rank, world_size=comm.size)

    def gathers(self, x: Any, out: Any) -> Variants:
        dist = self.dist
        whole = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        return {
            "into one tensor": [Call(whole, (out.view(-1), x))],
            "into a list": [Call(dist.all_gather, (list(out), x))],
        }

    def variants(self, op: str, x: Any, out: Any) -> Variants:
        if op != "all_gather_object":
            return super().variants(op, x, out)
        slots = [None] * self.dist.get_world_size()
        return {op: [Call(self.dist.all_gather_object, (slots, x)), Call(slots.copy)]}

    def close(self) -> None:
        self.dist.destroy_process_group()


class Paddle(_Framework):
    name = "paddle.distributed"

    def __init__(self, comm: Any, folder: str) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        ends = comm.all_gather_object(f"127.0.0.1:{port}")  # once no probe can take a call
        os.environ.update(
            PADDLE_TRAINER_ID=str(comm.rank),
            PADDLE_TRAINERS_NUM=str(comm.size),
            PADDLE_TRAINER_ENDPOINTS=",".join(ends),
            PADDLE_CURRENT_ENDPOINT=ends[comm.rank],
            PADDLE_MASTER=ends[0],
            PADDLE_DISTRI_BACKEND="gloo",
            MASTER_ADDR="127.0.0.1",
            MASTER_PORT=ends[0].rpartition(":")[2],
            GLOO_SOCKET_IFNAME="lo",
        )
        import paddle.distributed as dist

        self.dist = dist
        dist.init_parallel_env()

    def gathers(self, x: Any, out: Any) -> Variants:
        # The list variant fills a new tensor and then splits it, so it only adds to this one.
        return {"into one tensor": [Call(self.dist.stream.all_gather, (out.reshape([-1]), x))]}
