"""Starts the ranks of a `spawn`, hands them the function, and collects what they give."""

import contextlib
import os
import pickle
import socket
import sys
import time
from collections.abc import Callable, Iterable
from multiprocessing.connection import Connection, wait
from typing import Any, SupportsIndex, TypeVar

import cloudpickle

from anycomm._control import network, sockets
from anycomm._errors import CommError, PeerLostError, RemoteError
from anycomm._launch import spawn as launcher
from anycomm._runtime.invitation import group_size
from anycomm._runtime.settings import Settings
from anycomm._spawn.rank import Failure, module_files
from anycomm.plugin._registry import registry

T = TypeVar("T")

REPORT_SECONDS = 2.0
"""Once a rank has failed, the others get so long to say why, and to run their `finally` blocks."""
_LOOK_SECONDS = 0.02


def spawn(
    function: Callable[..., T],
    n: SupportsIndex,
    args: Iterable[object] = (),
    *,
    backend: str | None = None,
    timeout: float = 600.0,
    device: str | None = None,
    check: bool | None = None,
) -> list[T]:
    """Run `function(comm, *args)` on n new processes of this host. Gives the results in rank order.

    The function may be a lambda or a closure, or be defined in a notebook. If a rank fails, this
    raises with its traceback. The last four arguments are those of `init`.
    """
    if not callable(function):
        raise TypeError(f"function takes a communicator, and then args; got {function!r}")
    if isinstance(args, str | bytes) or not isinstance(args, Iterable):
        raise TypeError(f"args is a tuple, such as (x,); got a {type(args).__name__}")
    size, settings = group_size(n, "n"), Settings(backend, timeout, device, check).checked()
    mpi = settings.backend is not None and registry().backend(settings.backend).needs_mpirun
    try:
        call = cloudpickle.dumps((function, tuple(args)))
    except Exception as error:
        error.add_note("spawn can't pickle the function, something that it refers to, or its args")
        raise
    task = [pickle.dumps((sys.path, sys.argv, module_files(), tuple(settings)[:4])), call]
    name = f"anycomm-spawn-{os.urandom(16).hex()}"
    argv = [sys.executable, "-P", "-m", f"{__package__}.rank", name]
    with network.listen_locally(name) as listener:
        ranks = launcher.start(argv, size, mpi=mpi)
        try:
            with contextlib.closing(_Collector(listener, task, ranks)) as collector:
                collector.run()
        finally:
            ranks.kill()
    return collector.results(size)


class _Collector:
    """Each rank connects and is sent the task. It replies with its rank and how it fared."""

    def __init__(self, listener: socket.socket, task: list[bytes], ranks: launcher.Ranks) -> None:
        self._listener, self._task, self._ranks = listener, task, ranks
        self._connections: list[Connection] = []
        self._results: dict[int, bytes] = {}
        self._failures: dict[int, Failure] = {}  # the earliest first
        self._deaths: dict[int, str] = {}

    def run(self) -> None:
        limit = float("inf")
        while self._ranks.poll() is None and time.monotonic() < limit:
            self._serve(_LOOK_SECONDS)
            if self._failures or self._ranks.failures:
                limit = min(limit, time.monotonic() + REPORT_SECONDS)
        self._deaths = dict(self._ranks.failures)
        while self._serve(0):
            pass

    def _serve(self, seconds: float) -> bool:
        ready = wait([self._listener, *self._connections], seconds)
        for each in ready:
            if isinstance(each, Connection):
                self._read(each)
            elif sock := sockets.accept(self._listener):
                sock.setblocking(True)
                self._connections.append(Connection(sock.detach()))
                with contextlib.suppress(OSError):  # its end shows at the next read
                    for part in self._task:
                        self._connections[-1].send_bytes(part)
        return bool(ready)

    def _read(self, connection: Connection) -> None:
        with connection, contextlib.suppress(EOFError, OSError):
            self._connections.remove(connection)
            rank, failure = connection.recv()
            if failure is None:
                self._results[rank] = connection.recv_bytes()
            else:
                self._failures[rank] = Failure(*failure)

    def close(self) -> None:
        for connection in self._connections:
            connection.close()

    def results(self, size: int) -> list[Any]:
        """Raises the first cause of a failure, and not its echoes on the other ranks."""
        causes = [rank for rank, failure in self._failures.items() if not failure.is_echo]
        deaths = [rank for rank in self._deaths if rank not in self._failures]
        if causes:
            raise self._error_of(causes[0])
        if deaths and not self._ranks.under_mpirun:
            raise PeerLostError(self._deaths[deaths[0]], deaths[:1])
        absent = [rank for rank in range(size) if rank not in self._results]
        if self._failures:
            raise self._error_of(next(iter(self._failures)))
        if absent or deaths:
            how = "; ".join(self._deaths.values()) or f"rank {absent[0]} exited"
            raise PeerLostError(f"{how} before every function had returned", absent)
        return [pickle.loads(self._results[rank]) for rank in range(size)]

    def _error_of(self, rank: int) -> CommError:
        """A communicator's own error keeps its type and its ranks."""
        failure = self._failures[rank]
        text, cause = f"rank {rank} raised an exception:\n{failure.traceback}", None
        with contextlib.suppress(Exception):  # many exceptions don't survive pickling
            cause = pickle.loads(failure.error)
        if isinstance(cause, CommError) and type(cause).__module__ == "anycomm":
            return type(cause)(text, cause.ranks)
        error = RemoteError(text, [rank])
        error.__cause__ = cause if isinstance(cause, BaseException) else None
        return error
