"""Reads a rank's place from the launchers that an MPI library can start under.

Most of them speak PMI or PMIx, and set those variables beside their own.
"""

from anycomm._errors import BackendUnavailableError
from anycomm._launch import queries
from anycomm._launch.variables import (
    Environ,
    LaunchError,
    given_address,
    job_name,
    joined,
    number,
    ranks_and_sizes,
)
from anycomm.plugin._hooks import Launch
from anycomm.plugin._registry import registry

NAMES = ("openmpi", "mpich", "pmix", "flux", "pals", "jsrun", "mpi")
"""Their values of `Launch.launcher`."""

_HYDRA_LOCAL = ("MPI_LOCALRANKID", "MPI_LOCALNRANKS")
_PALS_LOCAL = ("PALS_LOCAL_RANKID", "PALS_LOCAL_SIZE")
_FLUX_JOB = ("FLUX_JOB_ID", "FLUX_JOB_ID_PATH")  # an id is unique only within one instance

# Answers go by these names beside the variables, so that they are checked in the same way.
_SIZE, _LOCAL_SIZE = "the size of MPI's world", "the number of ranks on this host"


def inside_slurm(environ: Environ, timeout: float | None) -> Launch | None:
    """These may use srun to reach other hosts, and their ranks then inherit its variables."""
    found = _open_mpi(environ) or _flux(environ) or _hydra(environ, timeout) or _jsrun(environ)
    return found or (_pmix(environ, timeout) if environ.get("PRTE_LAUNCHED") else None)


def imitated_by_slurm(environ: Environ, timeout: float | None) -> Launch | None:
    """srun sets the variables of these too, for MPI's sake."""
    return _pals(environ, timeout) or _pmi(environ) or _pmix(environ, timeout)


def _open_mpi(environ: Environ) -> Launch | None:
    names = [f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")]
    if not (environ.get(names[0]) or environ.get(names[1])):
        return None
    if environ.get("FLUX_TASK_RANK") and not environ.get("PMIX_NAMESPACE"):
        return None  # mpirun started the Flux instance, which drops only the PMIx variables
    job_id = joined(environ, "PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "ANYCOMM_JOB")
    return _launch(environ, "openmpi", names, job_id)


def _flux(environ: Environ) -> Launch | None:
    size = environ.get("FLUX_JOB_SIZE")
    if not (environ.get("FLUX_TASK_RANK") and size) or _inside_a_flux_task(environ):
        return None
    if environ.get("FLUX_JOB_NNODES") == "1":
        environ = {**environ, _LOCAL_SIZE: size}
    names = ["FLUX_TASK_RANK", "FLUX_JOB_SIZE", "FLUX_TASK_LOCAL_ID", _LOCAL_SIZE]
    return _launch(environ, "flux", names, joined(environ, *_FLUX_JOB))


def _inside_a_flux_task(environ: Environ) -> bool:
    """Whether the task has started a launcher of its own, to which Flux's variables don't apply."""
    sizes = {environ.get("FLUX_JOB_SIZE"), environ.get("PMI_SIZE")} - {None, ""}
    return len(sizes) > 1 or bool(environ.get("PRTE_LAUNCHED") or environ.get("PMI_ID"))


def _hydra(environ: Environ, timeout: float | None) -> Launch | None:
    if not environ.get("MPI_LOCALNRANKS"):
        return None
    if not (environ.get("PMI_ID") and environ.get("PMI_PORT")):  # which mpiexec -pmi-port sets
        return _pmi_rank(environ, _HYDRA_LOCAL, "")
    if queries.hydra_has_one_host():
        return _launch(environ, "mpich", ["PMI_ID", "MPI_LOCALNRANKS", *_HYDRA_LOCAL], "")
    return _without_size(environ, "mpich", ["PMI_ID", *_HYDRA_LOCAL], "", timeout)


def _jsrun(environ: Environ) -> Launch | None:
    names = [f"JSM_NAMESPACE_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")]
    if not (environ.get(names[0]) and environ.get(names[1])):
        return None
    # LSF's id is that of the allocation, which may run many jobs at once.
    job_id = environ.get("PMIX_NAMESPACE") and joined(environ, "LSB_JOBID", "PMIX_NAMESPACE")
    return _launch(environ, "jsrun", names, job_id or "")


def _pals(environ: Environ, timeout: float | None) -> Launch | None:
    if not environ.get("PALS_RANKID"):
        return None
    job_id = joined(environ, "PALS_APID")
    if environ.get("PMI_SIZE"):
        return _launch(environ, "pals", ["PALS_RANKID", "PMI_SIZE", *_PALS_LOCAL], job_id)
    return _without_size(environ, "pals", ["PALS_RANKID", *_PALS_LOCAL], job_id, timeout)


def _pmi(environ: Environ) -> Launch | None:
    flux = () if _inside_a_flux_task(environ) else _FLUX_JOB
    job_id = joined(environ, "PMI_JOBID", "PMI_KVSNAME", "PALS_APID", *flux)
    return _pmi_rank(environ, ("PMI_LOCAL_RANK", "PMI_LOCAL_SIZE"), job_id)


def _pmi_rank(environ: Environ, local: tuple[str, str], job_id: str) -> Launch | None:
    if not (environ.get("PMI_RANK") or environ.get("PMI_SIZE")):
        return None
    return _launch(environ, "mpich", ["PMI_RANK", "PMI_SIZE", *local], job_id)


def _pmix(environ: Environ, timeout: float | None) -> Launch | None:
    namespace = environ.get("PMIX_NAMESPACE", "")
    from_srun = namespace.startswith("slurm.") and environ.get("SLURM_PROCID")
    if from_srun or not environ.get("PMIX_RANK"):
        return None
    return _without_size(environ, "pmix", ["PMIX_RANK", "", _LOCAL_SIZE], namespace, timeout)


def _without_size(
    environ: Environ, launcher: str, names: list[str], job_id: str, timeout: float | None
) -> Launch | None:
    """For a launcher that sets none. None if RANK and WORLD_SIZE are to be followed instead."""
    rank_name, *local = names
    number(environ, rank_name)
    # In a job of `anycomm run`, the plain variables are those of the job around this one.
    stated = "" if environ.get("ANYCOMM_JOB") else environ.get("WORLD_SIZE", "")
    if stated not in ("", "1"):
        if environ.get("RANK") and given_address(environ):
            return None  # a wrapper script has said everything
        return _launch(environ, launcher, [rank_name, "WORLD_SIZE", *local], job_id)
    try:
        size, local_size = _ask_mpi(timeout)
    except BackendUnavailableError as error:
        if stated:
            return None
        raise LaunchError(
            f"a parallel launcher has set {rank_name}, but not the job's size: set WORLD_SIZE to "
            f"it on every rank, or to 1 to run alone. MPI can't be asked for it: {error}"
        ) from None
    answered = {**environ, _SIZE: str(size), _LOCAL_SIZE: str(local_size or "")}
    return _launch(answered, launcher, [rank_name, _SIZE, *local], job_id)


def _ask_mpi(timeout: float | None) -> tuple[int, int | None]:
    if timeout is None:
        world = queries.running_mpi()
        if world is None or world.size == 1:
            raise BackendUnavailableError("this process must leave starting it to the ranks")
        return world.size, None
    sizes: tuple[int, int] | None = registry().hook.anycomm_job_size(timeout=timeout)
    if sizes is None:
        raise BackendUnavailableError("the mpi plugin is not installed")
    return sizes


def _launch(environ: Environ, launcher: str, names: list[str], job_id: str) -> Launch:
    """`names` are the variables for the rank, the size, the local rank and the local size."""
    rank, size, local_rank, local_size = ranks_and_sizes(environ, *names)
    address = given_address(environ)
    job = job_name(launcher, job_id, address)
    # MPICH exports no job id. On one host the process that started the ranks stands for one.
    if not job_id.strip(":") and (local_size == size or not address):
        pid = queries.process_manager(environ.get("PMI_FD", ""))
        job = f"process:{pid}" if pid else job
    return Launch(launcher, rank, size, local_rank, local_size, address, job)
