"""Starts and ends MPI, which can be done once in a process."""

import atexit
import ctypes
import faulthandler
import functools
import os
import sys
from typing import Any

from anycomm.plugin import BackendUnavailableError

FINALIZE_SECONDS = 10.0
"""Longer than anycomm gives a process that is failing anyway, which so keeps its own status."""

in_doubt = False
"""A communicator failed, and none of all the ranks has closed in good order since."""


def start() -> Any:
    """mpi4py's MPI module, initialised and fit for use."""
    MPI = _initialise()
    vendor = MPI.get_vendor()[0]
    if MPI.Is_finalized():
        raise _refusal("MPI has been finalised, and can't be started again")
    if MPI.Query_thread() < MPI.THREAD_MULTIPLE:
        raise _refusal("MPI was started without MPI_THREAD_MULTIPLE, which is mpi4py's default")
    for variable in ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE"):
        if variable in os.environ:
            if os.environ[variable] != str(MPI.COMM_WORLD.size):
                raise _refusal(
                    f"the launcher started {os.environ[variable]} ranks, but {vendor} sees a world "
                    f"of {MPI.COMM_WORLD.size}; use the mpirun or mpiexec that came with {vendor}"
                )
            break
    return MPI


def _refusal(reason: str) -> BackendUnavailableError:
    return BackendUnavailableError(f"backend 'mpi' is unavailable: {reason}")


@functools.cache
def _initialise() -> Any:
    import mpi4py

    ours = "mpi4py.MPI" not in sys.modules and mpi4py.rc.finalize is None
    if ours:
        mpi4py.rc.finalize = False
    from mpi4py import MPI

    if not MPI.Is_initialized():
        MPI.Init_thread()
        ours = True
    atexit.register(_finalise, MPI, ours, os.getpid())
    return MPI


def _finalise(MPI: Any, ours: bool, pid: int) -> None:
    if os.getpid() != pid or MPI.Is_finalized():
        return
    if in_doubt:
        # Finalize waits for every rank, holding the GIL; this timer's thread doesn't need it.
        sys.stdout.flush()
        sys.stderr.flush()
        with open(os.devnull, "w") as nowhere:
            faulthandler.dump_traceback_later(FINALIZE_SECONDS, exit=True, file=nowhere)
            MPI.Finalize()
            faulthandler.cancel_dump_traceback_later()
    elif ours:
        MPI.Finalize()


def function(name: str) -> int:
    """The address that mpi4py's own calls go to, a preloaded profiler's included."""
    for scope in (None, start().__file__):
        if found := getattr(ctypes.CDLL(scope), name, None):
            return ctypes.cast(found, ctypes.c_void_p).value or 0
    raise _refusal(f"mpi4py's library doesn't export {name}; use a shared MPI-3 library")


@functools.cache
def cuda_aware() -> bool:
    query = getattr(ctypes.CDLL(start().__file__), "MPIX_Query_cuda_support", None)
    return query is not None and query() == 1
