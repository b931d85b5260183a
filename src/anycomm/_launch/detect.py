"""Finds this process's place in its job, according to the innermost launcher."""

import os
import re

from anycomm._launch import mpi_launchers, queries
from anycomm._launch.slurm import srun
from anycomm._launch.variables import (
    Environ,
    endpoint_in,
    given_address,
    job_name,
    joined,
    ranks_and_sizes,
    required_address,
)
from anycomm._launch.variables import LaunchError as LaunchError
from anycomm.plugin._hooks import Launch

ALONE = Launch("none", 0, 1, 0, 1, None, "none")

_LOCAL = ("LOCAL_RANK", "LOCAL_WORLD_SIZE")

# What a launcher tells each process: its place, its job, or how to reach the launcher. Settings
# such as PMIX_MCA_gds and PMI_NO_FORK are no sign of one, as login shells and images have them.
_SIGN = re.compile(
    r"""
    (?!.*_MCA_) PMI[X2]?_(\w+_)?(RANK|ID|JOBID|FD|PORT|NAMESPACE|KVSNAME|SERVER_URI\w*)
    | PMI[X2]?_(LOCAL_|JOB_)?SIZE | PALS_(\w*RANKID|LOCAL_SIZE|APID) | JSM_NAMESPACE_\w+
    | \w+_COMM_WORLD_(RANK|SIZE) | MPI_LOCAL(RANKID|NRANKS) | MPIRUN_(RANK|NPROCS)
    | FLUX_(TASK_RANK|JOB_SIZE) | ALPS_APP_PE | MP_CHILD
    """,
    re.VERBOSE,
)
# The rest of what describes one job, or would lead an MPI library to that job's launcher.
_OF_A_JOB = re.compile(
    r"""
    RANK | WORLD_SIZE | LOCAL_(RANK|WORLD_SIZE) | MASTER_(ADDR|PORT) | ANYCOMM_(ADDR|PROCESS)
    | TORCHELASTIC_\w+ | PADDLE_(TRAINER\w+|MASTER|CURRENT_ENDPOINT) | SLURM_PROCID
    | \w+_COMM_WORLD_\w+ | OMPI_UNIVERSE_SIZE | PRTE_LAUNCHED | HYDI_CONTROL_FD | PMI_\w+
    | PMIX_(SERVER_|DSTORE_|GDS_MODULE|SECURITY_MODE|BFROP_BUFFER_TYPE|HOSTNAME)\w*
    | FLUX_(TASK_\w+|JOB_(ID|ID_PATH|NNODES)|PMI_LIBRARY_PATH) | PALS_(APINFO|NODEID|SPOOL_DIR)
    """,
    re.VERBOSE,
)


def detect(environ: Environ = os.environ, *, timeout: float | None = 600.0) -> Launch:
    """This process's rank, world size and job. Raises LaunchError if a launcher left them open.

    If only MPI knows the size, the first call starts it, and so waits up to `timeout` seconds for
    every rank. With None it never does.
    """
    # These two are started by cluster launchers, and start none themselves.
    if environ.get("TORCHELASTIC_RUN_ID"):
        return _torchrun(environ)
    if environ.get("PADDLE_TRAINER_ID") and environ.get("PADDLE_TRAINERS_NUM"):
        return _paddle(environ)
    plain = environ.get("RANK") or environ.get("WORLD_SIZE")
    outer = _cluster_launcher(environ, timeout)
    if plain and (outer is None or _spawned_under(outer, environ)):
        return _plain(environ)
    return outer or _unknown(environ)


def is_launcher_variable(name: str) -> bool:
    """Whether a job started from inside another would be misled by inheriting this variable."""
    return bool(_SIGN.fullmatch(name) or _OF_A_JOB.fullmatch(name))


def _cluster_launcher(environ: Environ, timeout: float | None) -> Launch | None:
    if found := mpi_launchers.inside_slurm(environ, timeout):
        return found
    step = None if environ.get("ANYCOMM_JOB") and environ.get("RANK") else srun(environ)
    if step and step.size > 1:
        return step
    found = mpi_launchers.imitated_by_slurm(environ, timeout)
    # A step of one task is often a shell, in which the real job is then started.
    return found if found and (found.size > 1 or step is None) else step


def _spawned_under(outer: Launch, environ: Environ) -> bool:
    """Whether RANK was set by a spawner running inside `outer`, and not copied or left over."""
    size = environ.get("WORLD_SIZE", "")
    if not (environ.get("RANK") and size.isdecimal()) or int(size) <= outer.size:
        return False
    return outer.launcher in ("slurm", "flux") or 1 in (outer.local_size, outer.size)


def _unknown(environ: Environ) -> Launch:
    """No variable gives a rank. This process is alone only if nothing suggests otherwise."""
    world = queries.running_mpi()
    if world and world.size > 1:
        address = given_address(environ)
        return Launch("mpi", world.rank, world.size, None, None, address, job_name("", "", address))
    if signs := sorted(name for name in environ if environ[name] and _SIGN.fullmatch(name)):
        raise LaunchError(
            f"a parallel launcher has set {', '.join(signs[:3])}, but no rank and size that "
            "anycomm knows: set RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT on every rank, or "
            "import mpi4py.MPI before init; to run alone, set WORLD_SIZE=1"
        )
    return ALONE


def _torchrun(environ: Environ) -> Launch:
    place = ranks_and_sizes(environ, "RANK", "WORLD_SIZE", *_LOCAL)
    job = joined(environ, "TORCHELASTIC_RUN_ID", "MASTER_PORT", "TORCHELASTIC_RESTART_COUNT")
    return Launch("torchrun", *place, given_address(environ), f"torchrun:{job}")


def _paddle(environ: Environ) -> Launch:
    names = ("PADDLE_TRAINER_ID", "PADDLE_TRAINERS_NUM", "PADDLE_LOCAL_RANK", "PADDLE_LOCAL_SIZE")
    place = ranks_and_sizes(environ, *names)
    # Rank 0's own endpoint comes first, as Paddle's default group takes the master's.
    endpoint = environ.get("PADDLE_TRAINER_ENDPOINTS", "").partition(",")[0]
    if environ.get("ANYCOMM_ADDR") or not (endpoint or environ.get("PADDLE_MASTER")):
        address = required_address(environ, "PADDLE_TRAINERS_NUM", place[1])
    elif endpoint:
        address = endpoint_in("PADDLE_TRAINER_ENDPOINTS", endpoint)
    else:
        address = endpoint_in("PADDLE_MASTER", environ["PADDLE_MASTER"])
    return Launch("paddle", *place, address, f"paddle:{address}")


def _plain(environ: Environ) -> Launch:
    place = ranks_and_sizes(environ, "RANK", "WORLD_SIZE", *_LOCAL)
    if job := environ.get("ANYCOMM_JOB"):
        return Launch("anycomm", *place, given_address(environ), f"anycomm:{job}")
    address = required_address(environ, "WORLD_SIZE", place[1])
    return Launch("env", *place, address, job_name("env", "", address))
