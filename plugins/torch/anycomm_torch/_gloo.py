"""The `torch-gloo` backend."""

import ctypes
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from anycomm.plugin import Bootstrap, Buffer, Device, Handle
from anycomm_torch._arrays import tensor_of
from anycomm_torch._group import NO_TIMEOUT, GroupBackend, reduction_dtype
from anycomm_torch._options import options
from anycomm_torch._store import BootstrapStore

_UNUSED_TAG = 2
_FEW_RANKS, _FEW_BYTES = 8, 64 << 10
_GRACE = 1.0
"""The seconds that `abort` gives other threads to leave the library."""


class Gloo(GroupBackend):
    """Leaves reduce and reduce_scatter to the core's algorithms.

    Gloo's reduce overwrites the other ranks' inputs, and its reduce_scatter is an all_reduce of a
    copy.
    """

    blocking = True
    _kind = "GLOO"

    def __init__(self, rank: int, size: int, device: Device, bootstrap: Bootstrap) -> None:
        self._threads_in_library: list[None] = []  # an entry for each thread that is in the library
        super().__init__(rank, size, device, bootstrap)

    def _connect(self, store: BootstrapStore, bootstrap: Bootstrap) -> Any:
        gloo = dist.ProcessGroupGloo
        named = "" if bootstrap.one_host else os.environ.get("GLOO_SOCKET_IFNAME", "")
        places = [{"interface": name} for name in named.split(",") if name]
        settings = gloo._Options()
        settings._timeout = NO_TIMEOUT
        settings._threads = 1  # one collective runs at a time
        settings._devices = [
            gloo.create_device(**place, lazy_init=False)
            for place in places or [{"hostname": bootstrap.address}]
        ]
        return gloo(store, self.rank, self.size, settings)

    def _run(self, stream: int, start: Callable[..., Sequence[Any]], *args: Any) -> Handle | None:
        self._threads_in_library.append(None)
        try:
            for work in start(*args):
                work.wait()
        finally:
            self._threads_in_library.pop()
        return None

    def expect(self, buffer: Buffer, peer: int) -> Callable[[], object]:
        works = self._transfer((), [(tensor_of(buffer), peer)], 0)
        return partial(self._run, 0, list, works)

    def _copy(self, dst: Buffer, src: Buffer) -> None:
        ctypes.memmove(dst.address, src.address, src.nbytes)  # torch would wake its thread pool

    def supports(self, op: str, dtype: str, reduction: str | None, nbytes: int) -> bool:
        # Not every torch has avg on Gloo.
        return reduction != "avg" and super().supports(op, dtype, reduction, nbytes)

    def barrier(self, stream: int, block: bool) -> Handle | None:
        return self._run(stream, lambda: [self._group.barrier(options("Barrier"))])

    def all_gather(self, x: Buffer, out: Buffer, stream: int, block: bool) -> Handle | None:
        # Gloo's own gathers into a new buffer and copies out of it, at a third of the speed.
        mine = tensor_of(x)
        sends = [(mine, peer) for peer in self._peers]
        return self._run(
            stream, self._transfer_and_copy, sends, self._rows(out), self._row(out, self.rank), x
        )

    def all_reduce(
        self, x: Buffer, out: Buffer, reduction: str, stream: int, block: bool
    ) -> Handle | None:
        if reduction != "sum" or self.size > _FEW_RANKS or len(self._peers) * x.nbytes > _FEW_BYTES:
            return super().all_reduce(x, out, reduction, stream, block)
        # One exchange, where Gloo's ring takes two steps a rank, on another thread.
        memory = torch.empty(self.size * x.nbytes, dtype=torch.uint8, device="cpu")
        rows = Buffer(memory.data_ptr(), self.size * x.nbytes, owner=memory)
        self.all_gather(x, rows, stream, block)
        dtype = reduction_dtype(x.dtype)
        first, *rest = (tensor_of(self._row(rows, rank), dtype) for rank in range(self.size))
        total = tensor_of(out, dtype)
        for row in rest:  # in rank order, so that all get the same bits
            first = torch.add(first, row, out=total)
        return None

    def close(self) -> None:
        self._group = None  # its destructor joins the threads and closes the sockets

    def abort(self) -> None:
        group, self._group = self._group, None
        if group is None:
            return
        # Gloo's own abort does nothing, but an expired wait closes every connection.
        for peer in self._peers:
            with suppress(RuntimeError):
                nothing = torch.empty(1, dtype=torch.uint8, device="cpu")
                group.recv([nothing], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))
        # A thread that leaves the library while the interpreter is ending aborts the process.
        limit = time.monotonic() + _GRACE
        while self._threads_in_library and time.monotonic() < limit:
            time.sleep(0.001)
        if self._threads_in_library:
            # Gloo never wakes a wait whose message was cut short, and the destructor would join it.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(group))
