"""Reaches other hosts through a store that torch already runs: torchrun's, or the user's."""

import atexit
import importlib.util
import os
import sys
import threading
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

from anycomm import CommError, CommTimeoutError
from anycomm.plugin import Broadcast, Launch
from anycomm_torch._deadline import Deadline


def store_broadcast(launch: Launch) -> Broadcast | None:
    """A broadcast through torch's store, if any. It holds MASTER_PORT, which the core needs."""
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" and launch.launcher == "torchrun":
        if launch.address is None or importlib.util.find_spec("torch") is None:
            return None
        import torch.distributed

        host, port = launch.address
        return _broadcast_via(
            lambda: torch.distributed.TCPStore(host, port, timeout=timedelta(minutes=5)), launch
        )
    dist = sys.modules.get("torch.distributed")
    if dist is None or not dist.is_available() or not dist.is_initialized():
        return None
    if dist.get_world_size() != launch.size:
        return None
    return _broadcast_via(dist.distributed_c10d._get_default_store, launch)


def _broadcast_via(connect: Callable[[], Any], launch: Launch) -> Broadcast:
    def broadcast(key: str, data: bytes | None, timeout: float) -> bytes:
        # One store key serves every init, since a fresh process counts them differently.
        while _writers:
            _writers.pop().cancel()
        earlier = {record for other, record in _read.items() if other != key}
        exchange = _Exchange(connect, launch, earlier, data)
        if data is not None:
            _writers.append(exchange)
        _read[key] = exchange.result(timeout)
        return _read[key]

    return broadcast


_writers: list["_Exchange"] = []
_read: dict[str, bytes] = {}


class _Exchange(threading.Thread):
    """One broadcast through the store. It runs in a thread, as store calls can't be interrupted.

    torchrun's store outlives a restart, and its nodes may count restarts differently, so a key may
    hold a stale value. A reader therefore waits until a heartbeat counter changes, which rank 0
    increments until every rank has read the value.
    """

    def __init__(
        self, connect: Callable[[], Any], launch: Launch, earlier: set[bytes], data: bytes | None
    ) -> None:
        super().__init__(name="anycomm-store", daemon=True)
        self._connect, self._launch, self._key, self._data = connect, launch, "anycomm", data
        self._earlier = earlier
        self._connected = False
        self._error: Exception | None = None
        self._done = threading.Event()
        self._cancelled = threading.Event()
        self._seconds = 0.0

    def result(self, timeout: float) -> bytes:
        self._seconds, deadline = timeout, Deadline(timeout)
        atexit.register(self.cancel)
        self.start()
        try:
            while not (self._done.wait(0.05) or deadline.passed()):
                pass
        finally:
            if not self._done.is_set():
                self._cancelled.set()
        where = "{}:{}".format(*self._launch.address) if self._launch.address else "rank 0"
        if self._error or not self._connected:
            reason = str(self._error or f"no answer in {timeout:.3g} s").partition("\n")[0]
            raise CommError(
                f"rank {self._launch.rank} can't use torch's store at {where} ({reason}); check "
                "that this name resolves and the port is open, or set ANYCOMM_ADDR=host:port"
            )
        if self._data is None:
            raise CommTimeoutError(
                f"rank 0 did not reach init within {timeout:.3g} s; check that it was started "
                "and calls init",
                [0],
            )
        return self._data

    def run(self) -> None:
        try:
            store = self._connect()
            self._connected = True
            if self._data is None:
                self._read(store)
            else:
                self._write(store, self._data)
        except Exception as error:
            self._error = error
        self._done.set()
        atexit.unregister(self.cancel)

    def _write(self, store: Any, data: bytes) -> None:
        exchange = os.urandom(8)
        store.set(f"{self._key}/data", exchange + data)
        self._done.set()
        for _ in self._polls():
            if store.add(self._readers(exchange), 0) >= self._launch.size - 1:
                return
            store.add(f"{self._key}/heartbeat", 1)

    def _read(self, store: Any) -> None:
        before = store.add(f"{self._key}/heartbeat", 0)
        for _ in self._polls():
            if (beat := store.add(f"{self._key}/heartbeat", 0)) == before:
                continue
            before, value = beat, bytes(store.get(f"{self._key}/data"))
            if value[8:] not in self._earlier:
                self._data, readers = value[8:], self._readers(value[:8])
                if store.add(f"{readers}/{self._launch.rank}", 1) == 1:
                    store.add(readers, 1)
                return

    def _readers(self, exchange: bytes) -> str:
        return f"{self._key}/readers/{exchange.hex()}"

    def _polls(self) -> Iterator[None]:
        deadline, pause = Deadline(self._seconds), 0.002
        while not (deadline.passed() or self._cancelled.wait(pause)):
            yield
            pause = min(pause * 1.2, 0.2)

    def cancel(self) -> None:
        """Stop the thread: if it returns from torch while Python shuts down, the process aborts."""
        self._cancelled.set()
        self.join(0.5)
