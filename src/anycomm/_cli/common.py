"""What the commands share: errors, the choice of backends, and starting their own ranks."""

import os
import re
import shutil
import sys
import time
from collections.abc import Iterable
from typing import NoReturn

from anycomm._control.network import is_loopback
from anycomm._errors import BackendUnavailableError
from anycomm._launch import mpi_launchers, spawn
from anycomm._launch.detect import ALONE, LaunchError, detect
from anycomm.plugin._hooks import BackendInfo, Launch
from anycomm.plugin._registry import registry, why_unavailable

# These end the whole job as soon as one rank fails.
_FAIL_FAST_LAUNCHERS = ("openmpi", "pmix", "torchrun", "paddle")


class UsageError(Exception):
    """The command line asks for something impossible. Shown as one line, with exit status 2."""


def fail(message: str, status: int, *, every_rank: bool = False) -> NoReturn:
    """Print an error, on rank 0 alone if all ranks have it, and exit."""
    rank = _launch().rank
    if rank == 0:
        print(f"anycomm: {message}", file=sys.stderr)
    # If the job is still running after the wait, rank 0 didn't have this error.
    elif every_rank or let_rank_0_finish():
        print(f"anycomm: rank {rank}: {message}", file=sys.stderr)
    sys.exit(status)


def let_rank_0_finish() -> bool:
    """Delay a failing exit that would get rank 0 killed before it reports. True if delayed."""
    launch = _launch()
    if launch.rank == 0 or launch.launcher not in _FAIL_FAST_LAUNCHERS:
        return False
    if "mpi4py.MPI" in sys.modules:  # then MPI_Finalize does the waiting
        return False
    time.sleep(10)
    return True


def reports_for_its_host() -> bool:
    """Whether this is the first rank of a host, in a job that may span several.

    Such a rank reports a missing backend itself, because rank 0's host may have that backend.
    """
    launch = _launch()
    local = launch.address is not None and is_loopback(launch.address[0])
    return not (local or launch.local_size == launch.size or launch.local_rank)


def _launch() -> Launch:
    try:
        return detect(timeout=None)
    except LaunchError:
        return ALONE


def choose_backends(option: str | None, device: str | None) -> list[BackendInfo]:
    """The backends that `--backend` names, or else all that this job can use on `device`."""
    if device is not None and not re.fullmatch(r"cpu|(?!cpu:)[a-z][a-z0-9_]*(:\d+)?", device):
        raise UsageError(f"--device takes cpu, cuda or kind:N, not {device!r}")
    if option is not None:
        names = dict.fromkeys(filter(None, map(str.strip, option.split(","))))
        if not names:
            raise UsageError("--backend needs a name; `anycomm backends` lists them")
        return [registry().backend(name) for name in names]
    launch = detect()
    chosen = [
        entry.info
        for entry in registry().backends
        if entry.info
        and (device is None or device.partition(":")[0] in entry.info.memory)
        and not why_unavailable(entry)
        and not why_unsuited(entry.info, launch)
    ]
    if not chosen:
        where = f" for the device {device}" if device else ""
        raise BackendUnavailableError(
            f"no backend is available{where} in this job; `anycomm backends` gives the reasons"
        )
    return sorted(chosen, key=lambda info: (not info.one_host, not info.needs_mpirun))


def why_unsuited(info: BackendInfo, launch: Launch) -> str | None:
    """Why an installed backend can't serve a job started this way."""
    if info.one_host and launch.local_size not in (None, launch.size):
        return "it reaches one host, and this job spans several"
    if not info.needs_mpirun or launch.launcher in mpi_launchers.NAMES:
        return None
    if launch.size == 1:
        return None if spawn.find_mpirun() else "there is no mpirun on PATH"
    if launch.launcher == "slurm" and ("PMI_RANK" in os.environ or "PMIX_RANK" in os.environ):
        return None
    return "it needs ranks that were started by mpirun"


def relaunch(n: int | None, backends: Iterable[BackendInfo]) -> int | None:
    """Run this command line on n ranks and give its status; None if this process is a rank."""
    if n is not None and n < 1:
        raise UsageError(f"-n must be at least 1, not {n}")
    launch = detect()
    if n is None or n == launch.size:
        return None
    if launch.size > 1:
        raise UsageError(f"-n is {n}, but the launcher started {launch.size} ranks; leave -n out")
    mpi = any(info.needs_mpirun for info in backends)
    # The ranks search the working directory for modules only if this process did.
    flags = [] if sys.argv[0].endswith("__main__.py") else ["-P"]
    argv = [sys.executable, *flags, "-m", "anycomm", *sys.argv[1:]]
    return spawn.run(argv, n, mpi=mpi, env=_terminal() if mpi else None)


def _terminal() -> dict[str, str]:
    """Tells rich where the output ends up, as mpirun puts its own pipe or terminal in between."""
    terminal = sys.stdout.isatty()
    found = {"TTY_COMPATIBLE": str(int(terminal))}
    if terminal:
        found["COLUMNS"] = str(shutil.get_terminal_size().columns)
    return {name: value for name, value in found.items() if name not in os.environ}
