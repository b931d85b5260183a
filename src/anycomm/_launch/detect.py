"""Reads this process's place in its job from the variables that a launcher set."""

import os
import re
from collections.abc import Mapping

from anycomm._errors import CommError
from anycomm.plugin._hooks import Launch

Environ = Mapping[str, str]

ALONE = Launch("none", 0, 1, 0, 1, None, "none")

_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # Slurm numbers its batch and interactive steps from here up
_LOCAL = ("LOCAL_RANK", "LOCAL_WORLD_SIZE")


class LaunchError(CommError, ValueError):
    """The launcher's variables are malformed or incomplete."""


def detect(environ: Environ = os.environ) -> Launch:
    """This process's rank, world size and job, according to the innermost launcher."""
    # These two are started by cluster launchers, and start none themselves.
    if environ.get("TORCHELASTIC_RUN_ID"):
        return _torchrun(environ)
    if environ.get("PADDLE_TRAINER_ID") and environ.get("PADDLE_TRAINERS_NUM"):
        return _paddle(environ)
    plain = environ.get("RANK") or environ.get("WORLD_SIZE")
    outer = _open_mpi(environ) or _mpich(environ)
    if outer is None and plain and environ.get("ANYCOMM_JOB"):
        return _plain(environ)
    outer = outer or _slurm(environ)
    if plain and (outer is None or _spawned_under(outer, environ)):
        return _plain(environ)
    return outer or ALONE


def is_launcher_variable(name: str) -> bool:
    """Whether a job started from inside another would be misled by inheriting this variable."""
    ours = ("RANK", "WORLD_SIZE", *_LOCAL, "MASTER_ADDR", "MASTER_PORT", "ANYCOMM_ADDR")
    theirs = ("SLURM_PROCID", "PADDLE_MASTER", "PADDLE_CURRENT_ENDPOINT", "PMIX_NAMESPACE")
    families = ("TORCHELASTIC_", "PADDLE_TRAINER", "OMPI_COMM_WORLD_", "PMI_", "MPI_LOCAL")
    return name in ours + theirs or name.startswith((*families, "PMIX_RANK", "PMIX_SERVER_"))


def _spawned_under(outer: Launch, environ: Environ) -> bool:
    """Whether RANK was set by a spawner running inside `outer`, and not copied or left over."""
    size = environ.get("WORLD_SIZE", "")
    if not (environ.get("RANK") and size.isdecimal()) or int(size) <= outer.size:
        return False
    return outer.launcher == "slurm" or outer.local_size == 1


def _torchrun(environ: Environ) -> Launch:
    place = _ranks_and_sizes(environ, "RANK", "WORLD_SIZE", *_LOCAL)
    job = _join(environ, "TORCHELASTIC_RUN_ID", "MASTER_PORT", "TORCHELASTIC_RESTART_COUNT")
    return Launch("torchrun", *place, _address(environ), f"torchrun:{job}")


def _paddle(environ: Environ) -> Launch:
    names = ("PADDLE_TRAINER_ID", "PADDLE_TRAINERS_NUM", "PADDLE_LOCAL_RANK", "PADDLE_LOCAL_SIZE")
    place = _ranks_and_sizes(environ, *names)
    # Rank 0's own endpoint comes first, as Paddle's default group takes the master's.
    endpoint = environ.get("PADDLE_TRAINER_ENDPOINTS", "").partition(",")[0]
    if environ.get("ANYCOMM_ADDR") or not (endpoint or environ.get("PADDLE_MASTER")):
        address = _required_address(environ, "PADDLE_TRAINERS_NUM", place[1])
    elif endpoint:
        address = _endpoint("PADDLE_TRAINER_ENDPOINTS", endpoint)
    else:
        address = _endpoint("PADDLE_MASTER", environ["PADDLE_MASTER"])
    return Launch("paddle", *place, address, f"paddle:{address}")


def _open_mpi(environ: Environ) -> Launch | None:
    names = [f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")]
    if not (environ.get(names[0]) or environ.get(names[1])):
        return None
    job = _join(environ, "PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "ANYCOMM_JOB")
    return Launch(
        "openmpi", *_ranks_and_sizes(environ, *names), _address(environ), f"openmpi:{job}"
    )


def _mpich(environ: Environ) -> Launch | None:
    if not (environ.get("PMI_RANK") or environ.get("PMI_SIZE")):
        return None
    if environ.get("SLURM_PROCID") and not environ.get("MPI_LOCALNRANKS"):
        return None  # srun speaks PMI too
    place = _ranks_and_sizes(environ, "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS")
    address = _address(environ)
    # MPICH exports no job id. On one host the process that started the ranks stands for one.
    job = _process_manager() if place[3] == place[1] else address
    return Launch("mpich", *place, address, f"mpich:{job}")


def _process_manager() -> int:
    pid = os.getppid()
    try:
        while pid > 1:  # there may be wrapper scripts in between
            with open(f"/proc/{pid}/stat", "rb") as file:
                head, _, tail = file.read().rpartition(b")")
            if head.partition(b"(")[2].startswith((b"hydra_", b"mpiexec")):
                return pid
            pid = int(tail.split()[1])
    except OSError:
        pass
    return os.getppid()


def _slurm(environ: Environ) -> Launch | None:
    if not environ.get("SLURM_PROCID"):
        return None
    step = _number(environ, "SLURM_STEP_ID") if environ.get("SLURM_STEP_ID") else None
    if step is None:
        # A batch script is told of every task in the allocation, but runs alone.
        batch = environ.get("ENVIRONMENT") == "BATCH" or "SLURM_SUBMIT_DIR" in environ
        if batch and environ["SLURM_PROCID"] == "0":
            return None
    elif not 0 <= step < _FIRST_SPECIAL_STEP:
        return None
    count = "SLURM_STEP_NUM_TASKS" if environ.get("SLURM_STEP_NUM_TASKS") else "SLURM_NTASKS"
    rank, size, local_rank, _ = _ranks_and_sizes(
        environ, "SLURM_PROCID", count, "SLURM_LOCALID", ""
    )
    job_id = _number(environ, "SLURM_JOB_ID") if environ.get("SLURM_JOB_ID") else 0
    port = 20000 + (job_id * 101 + (step or 0)) % 9000  # below the kernel's and torch's ports
    address = _address(environ, port)
    nodes = environ.get("SLURM_STEP_NODELIST") or environ.get("SLURM_JOB_NODELIST")
    if address is None and nodes:
        address = _first_node(nodes), port
    job = f"slurm:{job_id or address}:{step}:{environ.get('SLURM_RESTART_COUNT', 0)}"
    return Launch("slurm", rank, size, local_rank, _tasks_here(environ, size), address, job)


def _first_node(nodes: str) -> str:
    """`gpu07` from `gpu[07-09,12],cpu1`."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", nodes).partition(",")[0]


def _tasks_here(environ: Environ, size: int) -> int | None:
    if (environ.get("SLURM_STEP_NUM_NODES") or environ.get("SLURM_NNODES")) == "1":
        return size
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    counts = [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]
    node = environ.get("SLURM_NODEID", "")
    return counts[int(node)] if node.isdecimal() and int(node) < len(counts) else None


def _plain(environ: Environ) -> Launch:
    place = _ranks_and_sizes(environ, "RANK", "WORLD_SIZE", *_LOCAL)
    if job := environ.get("ANYCOMM_JOB"):
        return Launch("anycomm", *place, _address(environ), f"anycomm:{job}")
    address = _required_address(environ, "WORLD_SIZE", place[1])
    return Launch("env", *place, address, f"env:{address}")


def _ranks_and_sizes(
    environ: Environ, rank_name: str, size_name: str, local_name: str, local_size_name: str
) -> tuple[int, int, int | None, int | None]:
    if environ.get(size_name) == "1" and not environ.get(rank_name):
        return 0, 1, 0, 1
    for given, absent in ((rank_name, size_name), (size_name, rank_name)):
        if not environ.get(absent):
            raise LaunchError(
                f"{absent} is not set, but {given} is {environ.get(given, 'needed too')}; "
                f"set both on every rank, or neither to run alone"
            )
    size = _within(environ, size_name, 1, 2**31 - 1)
    rank = _within(environ, rank_name, 0, size - 1, size_name)
    local_rank = local_size = None
    if environ.get(local_size_name):
        local_size = _within(environ, local_size_name, 1, size, size_name)
    if environ.get(local_name, "") not in ("", "-1"):  # trainers write -1 for "not set"
        bound = local_size_name if local_size else size_name
        local_rank = _within(environ, local_name, 0, (local_size or size) - 1, bound)
    return rank, size, local_rank, local_size


def _number(environ: Environ, name: str) -> int:
    try:
        return int(environ[name])
    except ValueError:
        raise LaunchError(f"{name} must be a whole number, not {environ[name]!r}") from None


def _within(environ: Environ, name: str, low: int, high: int, bound: str = "") -> int:
    value = _number(environ, name)
    if not low <= value <= high:
        reason = f", as {bound} is {environ[bound]}" if bound else ""
        raise LaunchError(f"{name} is {value}, but must be from {low} to {high}{reason}")
    return value


def _join(environ: Environ, *names: str) -> str:
    return ":".join(environ.get(name, "") for name in names)


def _address(environ: Environ, default_port: int | None = None) -> tuple[str, int] | None:
    if text := environ.get("ANYCOMM_ADDR"):
        return _endpoint("ANYCOMM_ADDR", text)
    host = environ.get("MASTER_ADDR", "").strip().strip("[]")
    port = default_port
    if host and environ.get("MASTER_PORT"):
        port = _within(environ, "MASTER_PORT", 1, 65535)
    return (host, port) if host and port else None


def _required_address(environ: Environ, size_name: str, size: int) -> tuple[str, int] | None:
    address = _address(environ)
    if address is None and size > 1:
        absent = [name for name in ("MASTER_ADDR", "MASTER_PORT") if not environ.get(name)]
        raise LaunchError(
            f"{size_name} is {size}, but nothing says where the ranks meet: set "
            f"{' and '.join(absent) or 'MASTER_ADDR'}, or ANYCOMM_ADDR=host:port, to rank 0's on "
            f"every rank, or start the job with `anycomm run -n {size}`"
        )
    return address


def _endpoint(name: str, text: str) -> tuple[str, int]:
    match = re.fullmatch(r"(?:\[([^\]]+)\]|([^:/\s]+)):(\d{1,5})", text.strip())
    if not match or not 0 < int(match[3]) < 65536:
        raise LaunchError(f"{name} must be host:port, such as node1:29400, not {text!r}")
    return match[1] or match[2], int(match[3])
