"""Reaches other hosts through MPI, for a job that mpirun started."""

import contextlib
import hashlib
import math
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

from anycomm import BackendUnavailableError, CommTimeoutError
from anycomm.plugin import Broadcast, Launch
from anycomm_mpi import _library, _unavailable

_MAX_BYTES = 4096
_HOST = hashlib.sha256(os.fsencode(os.uname().nodename)).digest()[:16]
_WITH_AN_ADDRESS = "ANYCOMM_ADDR=host:port"

# By key. MPI can't cancel a collective, so an init that is tried again takes up the same one.
_collectives: dict[str, tuple[Any, bytearray]] = {}

_WATCHDOG = """
import os, select, signal, sys
for _ in range(int(float(sys.argv[2]) / 0.1) + 1):  # in steps, so that a suspension is only one
    if select.select([0], [], [], 0.1)[0]:
        sys.exit()
print(sys.argv[3], file=sys.stderr, flush=True)
os.kill(int(sys.argv[1]), signal.SIGKILL)
"""


def offer(launch: Launch) -> Broadcast | None:
    if not _reaches_mpi(launch) or _unavailable():
        return None

    def broadcast(key: str, data: bytes | None, timeout: float) -> bytes:
        try:
            MPI = _start(f"rank {launch.rank}", timeout, _WITH_AN_ADDRESS)
            if MPI.COMM_WORLD.size != launch.size:
                raise _wrong_library(MPI)
        except BackendUnavailableError as error:
            raise BackendUnavailableError(
                f"the job's hosts can't meet through MPI, as {error}. For the other backends it "
                "is enough to set ANYCOMM_ADDR=host:port to rank 0's"
            ) from None
        if key not in _collectives:
            buffer = bytearray(_MAX_BYTES)
            if data is not None:
                buffer[: 2 + len(data)] = len(data).to_bytes(2) + data
            _collectives[key] = MPI.COMM_WORLD.Ibcast(buffer, 0), buffer
        late = f"rank {launch.rank} waited {timeout:.3g} s in init for rank 0, or a rank that MPI"
        buffer = _result(key, timeout, f"{late} relays through")
        return bytes(buffer[2 : 2 + int.from_bytes(buffer[:2])])

    return broadcast


def job_size(timeout: float) -> tuple[int, int]:
    """The ranks in MPI's world, and those of them on this host."""
    if "hosts" not in _collectives:
        if not _has_a_launcher():
            raise BackendUnavailableError("the launcher gives MPI no way to connect to it")
        if problem := _unavailable():
            raise BackendUnavailableError(problem)
        MPI = _start("a rank", timeout, f"WORLD_SIZE and {_WITH_AN_ADDRESS}")
        # Under a launcher that it doesn't know, a library sees a world of one.
        pmix = any(name.startswith("PMIX_SERVER_URI") for name in os.environ)
        if MPI.COMM_WORLD.size == 1 and not (pmix and MPI.get_vendor()[0] == "Open MPI"):
            raise _wrong_library(MPI)
        hosts = bytearray(len(_HOST) * MPI.COMM_WORLD.size)
        _collectives["hosts"] = MPI.COMM_WORLD.Iallgather(_HOST, hosts), hosts
    late = f"a rank waited {timeout:.3g} s in init for the others"
    hosts = _result("hosts", timeout, late)
    return len(hosts) // len(_HOST), hosts.count(_HOST)


def _start(who: str, timeout: float, advice: str) -> Any:
    with _or_end_the_process(who, timeout, advice):
        return _library.start()


def _wrong_library(MPI: Any) -> BackendUnavailableError:
    return BackendUnavailableError(
        f"{MPI.get_vendor()[0]} sees a world of {MPI.COMM_WORLD.size}; use the mpirun or mpiexec "
        "that came with it"
    )


def _result(key: str, seconds: float, late: str) -> bytearray:
    request, buffer = _collectives[key]
    pause = 0.0002
    try:
        while request and not request.Test():  # one that has completed is false
            if seconds < 0:
                raise CommTimeoutError(f"{late}; check that every rank calls init")
            time.sleep(pause)
            seconds -= pause  # the clock would count the time that the job was suspended
            pause = min(pause * 1.1, 0.02)
    except BaseException:
        _library.in_doubt = True
        raise
    return buffer


def _reaches_mpi(launch: Launch) -> bool:
    if launch.launcher in ("mpich", "pmix", "flux", "pals", "jsrun"):
        return _has_a_launcher()
    return launch.launcher in ("openmpi", "mpi")


def _has_a_launcher() -> bool:
    """A rank, a size and a job id that were set by hand give MPI nothing to connect to."""
    told = {name for name in os.environ if name.startswith(("PMI_", "PMIX_", "PALS_APINFO"))}
    return bool(told - {"PMI_RANK", "PMI_SIZE", "PMI_JOBID", "PMIX_RANK", "PMIX_NAMESPACE"})


@contextlib.contextmanager
def _or_end_the_process(who: str, timeout: float, advice: str) -> Iterator[None]:
    """MPI_Init waits for all ranks with the GIL held, so only another process can time it."""
    diagnosis = (
        f"anycomm: CommTimeoutError: {who} waited {timeout:.3g} s in MPI_Init, which can't "
        "be interrupted and doesn't say for whom; check that every rank calls init. With "
        f"{advice} set, ranks meet without MPI and the absent ones are named"
    )
    with contextlib.ExitStack() as stack:
        if math.isfinite(timeout):
            words = [str(os.getpid()), str(min(timeout, 1e9)), diagnosis]
            command = [sys.executable, "-I", "-S", "-c", _WATCHDOG, *words]
            watchdog = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE))
            stack.callback(watchdog.kill)
        main = threading.current_thread() is threading.main_thread()
        if main and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            stack.callback(
                signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.SIG_DFL)
            )
        yield
