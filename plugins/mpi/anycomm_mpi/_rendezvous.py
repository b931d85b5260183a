"""Reaches other hosts through MPI, for a job that mpirun started."""

import contextlib
import math
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator

from anycomm import BackendUnavailableError, CommTimeoutError
from anycomm.plugin import Broadcast, Launch
from anycomm_mpi import _library, _unavailable

_MAX_BYTES = 4096

_WATCHDOG = """
import os, select, signal, sys
if not select.select([0], [], [], float(sys.argv[2]))[0]:
    print(sys.argv[3], file=sys.stderr, flush=True)
    os.kill(int(sys.argv[1]), signal.SIGKILL)
"""


def offer(launch: Launch) -> Broadcast | None:
    if launch.launcher not in ("openmpi", "mpich") or _unavailable():
        return None

    def broadcast(key: str, data: bytes | None, timeout: float) -> bytes:
        limit = time.monotonic() + timeout
        try:
            with _or_end_the_process(launch.rank, timeout):
                MPI = _library.start()
        except BackendUnavailableError as error:
            raise BackendUnavailableError(
                f"the job's hosts can't meet through MPI, as {error}. For the other backends it "
                "is enough to set ANYCOMM_ADDR=host:port to rank 0's"
            ) from None
        buffer = bytearray(_MAX_BYTES)
        if data is not None:
            buffer[: 2 + len(data)] = len(data).to_bytes(2) + data
        request = MPI.COMM_WORLD.Ibcast(buffer, 0)
        pause = 0.0002
        try:
            while not request.Test():
                if time.monotonic() > limit:
                    raise CommTimeoutError(
                        f"rank {launch.rank} waited {timeout:.3g} s in init for rank 0, or a rank "
                        "that MPI relays through; check that every rank calls init"
                    )
                time.sleep(pause)
                pause = min(pause * 1.1, 0.02)
        except BaseException:
            _abandoned.append((request, buffer))
            _library.in_doubt = True
            raise
        return bytes(buffer[2 : 2 + int.from_bytes(buffer[:2])])

    return broadcast


_abandoned: list[object] = []  # MPI may yet write to these


@contextlib.contextmanager
def _or_end_the_process(rank: int, timeout: float) -> Iterator[None]:
    """MPI_Init waits for all ranks with the GIL held, so only another process can time it."""
    diagnosis = (
        f"anycomm: CommTimeoutError: rank {rank} waited {timeout:.3g} s in MPI_Init, which can't "
        "be interrupted and doesn't say for whom; check that every rank calls init. With "
        "ANYCOMM_ADDR=host:port set, ranks meet without MPI and the absent ones are named"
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
