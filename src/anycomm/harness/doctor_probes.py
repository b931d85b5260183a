"""Checks of a job's environment that one rank can make without communicating."""

import errno
import mmap
import os
import socket
from collections.abc import Iterator
from typing import NamedTuple

from anycomm._control import interfaces
from anycomm._runtime import memfd
from anycomm.plugin import Launch

_ENOUGH_SHM = 256 << 20


class Finding(NamedTuple):
    area: str
    """launcher, port, interface, shared memory or versions."""
    cause: str
    fix: str
    fatal: bool = False
    """Whether it stops anycomm itself, and not only slows it or stops other libraries."""


def probe(launch: Launch, several_hosts: bool) -> list[Finding]:
    return [*_launcher(launch), *_port(launch), *_interfaces(several_hosts), *_shared_memory()]


def _launcher(launch: Launch) -> Iterator[Finding]:
    tasks = os.environ.get("SLURM_NTASKS", "1")
    if launch.launcher == "none" and tasks != "1":
        yield Finding(
            "launcher",
            f"Slurm allocated {tasks} tasks, but this process runs alone",
            "start it with srun",
        )
    stated = os.environ.get("RANK", launch.rank), os.environ.get("WORLD_SIZE", launch.size)
    if tuple(map(str, stated)) != (str(launch.rank), str(launch.size)):
        yield Finding(
            "launcher",
            f"RANK and WORLD_SIZE contradict {launch.launcher}, which anycomm follows",
            "unset them, or torch.distributed will see another world",
        )
    pinned = len(os.sched_getaffinity(0)) == 1 < (os.cpu_count() or 1)
    if pinned and launch.launcher in ("openmpi", "pmix"):
        yield Finding(
            "launcher",
            "the process is pinned to one core, its helper threads too",
            "give mpirun --bind-to none, or more cores for each rank",
        )


def _port(launch: Launch) -> Iterator[Finding]:
    if launch.rank != 0 or launch.launcher != "env" or launch.address is None:
        return
    port = launch.address[1]
    with socket.socket() as sock:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            sock.bind(("", port))
        except OSError as error:
            state = "is taken" if error.errno == errno.EADDRINUSE else "needs privileges"
            yield Finding(
                "port",
                f"port {port} {state}; a job on several hosts needs it, and so does torch",
                f"choose another MASTER_PORT; `ss -ltnp sport = :{port}` shows who holds this one",
            )


def _interfaces(several_hosts: bool) -> Iterator[Finding]:
    present = list(dict.fromkeys(name for name, _ in interfaces.listed()))
    outward = ", ".join(name for name in present if name != "lo" or not several_hosts)
    for variable in ("ANYCOMM_IFNAME", "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        value = os.environ.get(variable, "")
        if not value or value.startswith("^"):
            continue
        names = value.lstrip("=").split(",")
        by_prefix = variable.startswith("NCCL") and not value.startswith("=")
        chosen = [
            name
            for name in present
            if name in names or (by_prefix and name.startswith(tuple(names)))
        ]
        fix = f"unset it, or name one of {outward or 'the interfaces, once one is up'}"
        fatal = several_hosts and variable == "ANYCOMM_IFNAME"
        if not chosen:
            yield Finding("interface", f"{variable}={value} names none that is up", fix, fatal)
        elif several_hosts and chosen == ["lo"]:
            yield Finding("interface", f"{variable}={value} reaches no other host", fix, fatal)


def _shared_memory() -> Iterator[Finding]:
    try:
        with open(memfd.create(b"anycomm-doctor"), "wb") as file:
            file.truncate(1 << 20)
            mmap.mmap(file.fileno(), 1 << 20).close()
    except OSError as error:
        yield Finding(
            "shared memory",
            f"a shared mapping of 1 MiB can't be made ({error.strerror})",
            "allow memfd_create in the container's seccomp profile, and raise ulimit -f and -v",
            fatal=True,
        )
    if not os.access("/dev/shm", os.W_OK):
        cause = "/dev/shm is absent or read-only, and MPI and NCCL use it"
        yield Finding("shared memory", cause, "mount a tmpfs there")
    elif (space := os.statvfs("/dev/shm")).f_blocks:  # no blocks means no limit
        free = space.f_bavail * space.f_frsize
        if free < _ENOUGH_SHM:
            cause = f"/dev/shm has {free >> 20} MiB free: enough for shm, little for MPI and NCCL"
            yield Finding("shared memory", cause, "enlarge it, as with docker run --shm-size=1g")
