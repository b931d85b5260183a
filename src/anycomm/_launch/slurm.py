"""Reads a task's place in a Slurm job step."""

import re

from anycomm._launch.variables import Environ, given_address, job_name, number, ranks_and_sizes
from anycomm.plugin._hooks import Launch

_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # Slurm numbers its batch and interactive steps from here up


def srun(environ: Environ) -> Launch | None:
    """None in a batch script or an interactive shell, which srun did not start."""
    if not environ.get("SLURM_PROCID"):
        return None
    step = number(environ, "SLURM_STEP_ID") if environ.get("SLURM_STEP_ID") else None
    if step is None:
        # A batch script is told of every task in the allocation, but runs alone.
        batch = environ.get("ENVIRONMENT") == "BATCH" or "SLURM_SUBMIT_DIR" in environ
        if batch and environ["SLURM_PROCID"] == "0":
            return None
    elif not 0 <= step < _FIRST_SPECIAL_STEP:
        return None
    count = "SLURM_STEP_NUM_TASKS" if environ.get("SLURM_STEP_NUM_TASKS") else "SLURM_NTASKS"
    rank, size, local_rank, _ = ranks_and_sizes(environ, "SLURM_PROCID", count, "SLURM_LOCALID", "")
    job_id = number(environ, "SLURM_JOB_ID") if environ.get("SLURM_JOB_ID") else 0
    port = 20000 + (job_id * 101 + (step or 0)) % 9000  # below the kernel's and torch's ports
    address = given_address(environ, port)
    nodes = environ.get("SLURM_STEP_NODELIST") or environ.get("SLURM_JOB_NODELIST")
    if address is None and nodes:
        address = _first_node(nodes), port
    attempt = f"{job_id}:{step}:{environ.get('SLURM_RESTART_COUNT', 0)}" if job_id else ""
    job = job_name("slurm", attempt, address)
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
