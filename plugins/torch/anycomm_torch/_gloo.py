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

from anycomm.plugin import Backend, Bootstrap, Buffer, Device, Transfer
from anycomm_torch._arrays import SIGNED, tensor_of
from anycomm_torch._baseline import REDUCIBLE, array_call, as_process_group, object_call
from anycomm_torch._gloo_waits import Relay, wake
from anycomm_torch._options import NO_TIMEOUT, options
from anycomm_torch._store import BootstrapStore

_UNUSED_TAG = 2
_FEW_RANKS, _FEW_BYTES = 8, 64 << 10
_SLICE = timedelta(milliseconds=50)
_GRACE = 1.0
"""The seconds that `abort` gives other threads to leave the library."""

Parts = Sequence[tuple[Any, int]]
"""Tensors, each with its peer."""


class Gloo(Backend):
    """Leaves reduce and reduce_scatter to the core's algorithms.

    Gloo's reduce overwrites the other ranks' inputs, and its reduce_scatter is an all_reduce of a
    copy.
    """

    blocking = True
    arrays = "torch"

    def __init__(self, rank: int, size: int, device: Device, bootstrap: Bootstrap) -> None:
        super().__init__(rank, size, device, bootstrap)
        self._threads_in_library: list[None] = []  # an entry for each thread that is in the library
        self._awaited: list[Any] = []  # the sends and receives that those threads wait for
        self._collective: Any = None  # the work of one of Gloo's own, until it has succeeded
        self._aborted = False
        # Each rank starts with its neighbour, so that no rank is everyone's first peer.
        self._peers = [(rank + step) % size for step in range(1, size)]
        self._group: Any = None
        if size > 1:
            settings, relay = self._settings(bootstrap), Relay(bootstrap)
            self._store = store = BootstrapStore(relay, size)
            with store.connecting():
                self._group = relay.run(partial(dist.ProcessGroupGloo, store, rank, size, settings))

    def _settings(self, bootstrap: Bootstrap) -> Any:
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
        return settings

    def _run(self, start: Callable[..., Sequence[Any]], *args: Any) -> None:
        self._threads_in_library.append(None)
        try:
            for work in start(*args):
                self._awaited.append(work)
                try:
                    if not work.wait():
                        raise ConnectionError("the channel was aborted")
                finally:
                    self._awaited.remove(work)
        finally:
            self._threads_in_library.pop()

    def _run_collective(self, name: str, *args: Any) -> None:
        """One of Gloo's own. Its thread is never woken if a message is cut short, but this is."""
        self._threads_in_library.append(None)
        try:
            self._collective = work = getattr(self._group, name)(*args)
            while not self._aborted:
                try:
                    work.wait(_SLICE)
                except RuntimeError:
                    if not work.is_completed():
                        continue
                    work.wait()  # raises the work's own error, if that was one
                self._collective = None
                return
            raise ConnectionError("the channel was aborted")
        finally:
            self._threads_in_library.pop()

    def expect(self, buffer: Buffer, peer: int) -> Callable[[], object]:
        works = self._transfer((), [(tensor_of(buffer), peer)], 0)
        return partial(self._run, list, works)

    def _transfer(self, sends: Parts, recvs: Parts, tag: int = 1) -> Sequence[Any]:
        group = self._group
        # Receives first: Gloo holds a message back until its receive has been announced.
        works = [group.recv([tensor], peer, tag) for tensor, peer in recvs]
        return works + [group.send([tensor], peer, tag) for tensor, peer in sends]

    def _rows(self, buffer: Buffer) -> Parts:
        return [(tensor_of(self._row(buffer, peer)), peer) for peer in self._peers]

    def _row(self, buffer: Buffer, rank: int) -> Buffer:
        step = buffer.nbytes // self.size
        return buffer[rank * step : (rank + 1) * step]

    def post(self, sends: Sequence[Transfer], recvs: Sequence[Transfer], stream: int) -> None:
        outgoing = [(tensor_of(buffer), peer) for buffer, peer in sends]
        incoming = [(tensor_of(buffer), peer) for buffer, peer in recvs]
        return self._run(self._transfer, outgoing, incoming, 0)

    def supports(self, op: str, dtype: str, reduction: str | None, nbytes: int) -> bool:
        if reduction in ("sum", "prod"):
            dtype = SIGNED.get(dtype, dtype)
        # Not every torch has avg on Gloo.
        return reduction is None or (
            op == "all_reduce" and reduction != "avg" and dtype in REDUCIBLE
        )

    # These three are batches of transfers, straight into `out`. Gloo's own copy the data more often
    # and hand each call to another thread.

    def _transfer_and_copy(
        self, sends: Parts, recvs: Parts, dst: Buffer, src: Buffer
    ) -> Sequence[Any]:
        """Start the transfers, and copy this rank's own part while they are in flight."""
        works = self._transfer(sends, recvs)
        if dst.address != src.address:
            ctypes.memmove(dst.address, src.address, src.nbytes)  # torch would wake its thread pool
        return works

    def all_to_all(self, x: Buffer, out: Buffer, stream: int, block: bool) -> None:
        own = self._row(out, self.rank), self._row(x, self.rank)
        return self._run(self._transfer_and_copy, self._rows(x), self._rows(out), *own)

    def gather(self, x: Buffer, out: Buffer | None, root: int, stream: int, block: bool) -> None:
        if out is None:
            return self._run(self._transfer, [(tensor_of(x), root)], ())
        return self._run(self._transfer_and_copy, (), self._rows(out), self._row(out, root), x)

    def scatter(self, x: Buffer | None, out: Buffer, root: int, stream: int, block: bool) -> None:
        if x is None:
            return self._run(self._transfer, (), [(tensor_of(out), root)])
        return self._run(self._transfer_and_copy, self._rows(x), (), out, self._row(x, root))

    def broadcast(self, x: Buffer, root: int, stream: int, block: bool) -> None:
        how = options("Broadcast", None, root)
        return self._run_collective("broadcast", [tensor_of(x)], how)

    def barrier(self, stream: int, block: bool) -> None:
        return self._run_collective("barrier", options("Barrier"))

    def all_gather(self, x: Buffer, out: Buffer, stream: int, block: bool) -> None:
        # Gloo's own gathers into a new buffer and copies out of it, at a third of the speed.
        mine = tensor_of(x)
        sends = [(mine, peer) for peer in self._peers]
        return self._run(
            self._transfer_and_copy, sends, self._rows(out), self._row(out, self.rank), x
        )

    def all_reduce(self, x: Buffer, out: Buffer, reduction: str, stream: int, block: bool) -> None:
        dtype = SIGNED.get(x.dtype, x.dtype)
        total = tensor_of(out, dtype)
        if reduction != "sum" or self.size > _FEW_RANKS or len(self._peers) * x.nbytes > _FEW_BYTES:
            if out.address != x.address:  # Gloo reduces only in place
                total.copy_(tensor_of(x, dtype))
            how = options("Allreduce", reduction)
            return self._run_collective("allreduce", [total], how)
        # One exchange, where Gloo's ring takes two steps a rank, on another thread.
        memory = torch.empty(self.size * x.nbytes, dtype=torch.uint8, device="cpu")
        rows = Buffer(memory.data_ptr(), self.size * x.nbytes, owner=memory)
        self.all_gather(x, rows, stream, block)
        first, *rest = (tensor_of(self._row(rows, rank), dtype) for rank in range(self.size))
        for row in rest:  # in rank order, so that all get the same bits
            first = torch.add(first, row, out=total)
        return None

    def baseline(
        self, op: str, x: Any, out: Buffer | None, reduction: str, root: int
    ) -> Callable[[], object] | None:
        if self._group is None:
            return None
        group = as_process_group(self._group, "GLOO", self.device)
        if op.endswith("_object"):
            return object_call(group, op, x, root)
        return array_call(group, op, x, out, reduction, root)

    def close(self) -> None:
        self._group = None  # its destructor joins the threads and closes the sockets

    def abort(self) -> bool:
        group, self._group, self._aborted = self._group, None, True
        if group is None:
            return True
        # Gloo's own abort does nothing, but an expired wait closes every connection.
        for peer in self._peers:
            with suppress(RuntimeError):
                nothing = torch.empty(1, dtype=torch.uint8, device="cpu")
                group.recv([nothing], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))
        # A thread that leaves the library while the interpreter is ending aborts the process.
        limit = time.monotonic() + _GRACE
        while self._is_busy() and time.monotonic() < limit:
            for work in self._awaited.copy():
                wake(work)
            time.sleep(0.001)
        if self._is_busy():  # the destructor would join a thread that never wakes
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(group))
            return False
        self._collective = None
        return True

    def _is_busy(self) -> bool:
        work = self._collective
        return bool(self._threads_in_library) or (work is not None and not work.is_completed())
