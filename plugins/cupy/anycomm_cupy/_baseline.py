"""CuPy's own NCCL calls, for benchmarks."""

import ctypes
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import cupy
from cupy.cuda import nccl

from anycomm.plugin import Bootstrap, Buffer, Transfer
from anycomm_cupy._cuda import on_device
from anycomm_nccl.backend import REDUCTIONS, TYPES

_BYTE = TYPES["uint8"]

_Call = tuple[Any, ...]
"""A function and all its arguments except the last, which is the stream."""


class CupyBaseline:
    def __init__(self, rank: int, size: int, index: int, bootstrap: Bootstrap) -> None:
        self._rank, self._size, self._index = rank, size, index
        with on_device(index):
            unique = bootstrap.all_gather(nccl.get_unique_id() if rank == 0 else b"")[0]
            self._comm = nccl.NcclCommunicator(size, unique, rank)
            self._byte = cupy.empty(1, "uint8")
        # Collecting it calls ncclCommDestroy, which can block at exit, and in a forked child
        # would stop the parent's proxy. Only close and abort may end it.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._comm))

    def close(self) -> None:
        self._end(self._comm.destroy)

    def abort(self) -> None:
        self._end(self._comm.abort)

    def _end(self, end: Callable[[], None]) -> None:
        with on_device(self._index):
            end()
        ctypes.pythonapi.Py_DecRef(ctypes.py_object(self._comm))

    def call(
        self, op: str, x: Any, out: Buffer | None, reduction: str, root: int
    ) -> Callable[[], object] | None:
        comm, rank, byte = self._comm, self._rank, self._byte.data.ptr
        after, before = (rank + 1) % self._size, (rank - 1) % self._size
        into: Any = x if out is None else out
        if "reduce" in op and x.dtype not in TYPES:
            return None

        def reducing(method: Any) -> _Call:
            how = TYPES[x.dtype], REDUCTIONS[reduction]
            return method, x.address, into.address, into.count, *how

        calls: dict[str, Callable[[], _Call]] = {
            "barrier": lambda: (comm.allReduce, byte, byte, 1, _BYTE, REDUCTIONS["max"]),
            "all_gather": lambda: (comm.allGather, x.address, into.address, x.nbytes, _BYTE),
            "all_to_all": lambda: self._group(self._rows(x), self._rows(out)),
            "broadcast": lambda: (comm.bcast, (x or into).address, into.nbytes, _BYTE, root),
            "gather": lambda: self._group([(x, root)], self._rows(out) * (rank == root)),
            "scatter": lambda: self._group(self._rows(x) * (rank == root), [(into, root)]),
            "all_reduce": lambda: reducing(comm.allReduce),
            "reduce_scatter": lambda: reducing(comm.reduceScatter),
            "reduce": lambda: (*reducing(comm.reduce), root),
            "send": lambda: (comm.send, x.address, x.nbytes, _BYTE, root),
            "recv": lambda: (comm.recv, into.address, into.nbytes, _BYTE, root),
            "sendrecv": lambda: self._group([(x, after)], [(into, before)]),
        }
        if op not in calls:
            return None
        stream = cupy.cuda.get_current_stream(self._index)
        function, *arguments = calls[op]()
        call = partial(function, *arguments, stream.ptr)
        vars(call)["buffers"] = (x, out)  # the arguments are only addresses
        return (lambda: (call(), stream.synchronize())) if op == "barrier" else call

    def _group(self, sends: Sequence[Transfer], recvs: Sequence[Transfer]) -> _Call:
        send, recv = self._comm.send, self._comm.recv
        calls = [(send, buffer.address, buffer.nbytes, peer) for buffer, peer in sends]
        calls += [(recv, buffer.address, buffer.nbytes, peer) for buffer, peer in recvs]
        return _run_group, calls

    def _rows(self, buffer: Buffer | None) -> list[Transfer]:
        if buffer is None:
            return []
        row = buffer.nbytes // self._size
        return [(buffer[peer * row : (peer + 1) * row], peer) for peer in range(self._size)]


def _run_group(calls: Sequence[_Call], stream: int) -> None:
    nccl.groupStart()
    try:
        for method, address, nbytes, peer in calls:
            method(address, nbytes, _BYTE, peer, stream)
    finally:
        nccl.groupEnd()
