"""Finds out from the launcher's processes, or a running MPI library, what no variable says.

It never speaks PMI or PMIx itself. Launchers take such a client for the rank's MPI library, and
the real one then fails to start.
"""

import contextlib
import functools
import os
import socket
import struct
import sys
from collections.abc import Iterator
from typing import NamedTuple


class World(NamedTuple):
    rank: int
    size: int


class _Process(NamedTuple):
    pid: int
    name: bytes
    parent: int


def running_mpi() -> World | None:
    """MPI's own world, if the program has started it through mpi4py."""
    library = sys.modules.get("mpi4py.MPI")
    if library is None or not library.Is_initialized() or library.Is_finalized():
        return None
    return World(library.COMM_WORLD.rank, library.COMM_WORLD.size)


@functools.cache
def process_manager(pmi_descriptor: str) -> int | None:
    """The process that started this host's ranks, if it can be told from a user's shell."""
    if hydra := _hydra():
        return hydra.pid
    with contextlib.suppress(OSError, ValueError):
        # Without the flag, a default timeout would have Python make MPI's socket non-blocking.
        kind = socket.SOCK_STREAM | socket.SOCK_NONBLOCK
        sock = socket.socket(type=kind, fileno=int(pmi_descriptor))
        try:
            credentials = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        finally:
            sock.detach()
        return int(struct.unpack("3i", credentials)[0]) or None
    return None


def _hydra() -> _Process | None:
    """MPICH's launcher, or its proxy on this host."""
    return next((p for p in _ancestors() if p.name.startswith((b"hydra_", b"mpiexec"))), None)


@functools.cache
def hydra_has_one_host() -> bool:
    """False if it can't be told. mpiexec starts a child for each host before any rank."""
    proxy = _hydra()
    launcher = proxy and _process(proxy.parent)
    if not (launcher and launcher.name.startswith((b"mpiexec", b"mpirun"))):
        return False
    everyone = (_process(int(name)) for name in os.listdir("/proc") if name.isdecimal())
    return [each for each in everyone if each and each.parent == launcher.pid] == [proxy]


def _ancestors() -> Iterator[_Process]:
    """Nearest first. There may be wrapper scripts below the launcher."""
    pid = os.getppid()
    while process := _process(pid):
        yield process
        pid = process.parent


def _process(pid: int) -> _Process | None:
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            head, _, tail = file.read().rpartition(b")")
    except OSError:
        return None
    return _Process(pid, head.partition(b"(")[2], int(tail.split()[1])) if tail else None
