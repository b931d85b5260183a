"""Start-up with no configuration under each launcher, and what happens when it can't."""

import os
import signal
import socket
import sys
from pathlib import Path

import numpy as np
import pytest

import anycomm
import launched
import ranks
from anycomm._launch.detect import detect
from launched import attempt, free_port, python

TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]


def mpich():
    """MPICH's mpiexec and the python that goes with it."""
    default = ranks.TESTS.parent / ".venv-mpich" / "bin" / "python"
    found = Path(os.environ.get("ANYCOMM_TEST_MPICH_PYTHON", default)).absolute()
    assert found.exists(), "set ANYCOMM_TEST_MPICH_PYTHON to a python that has anycomm[mpich]"
    return [found.with_name("mpiexec"), "-hosts", "127.0.0.1", "-iface", "lo", "-n", 2], found


def plain(size, address="127.0.0.1", port=None, started=None):
    meeting = {"MASTER_ADDR": address, "MASTER_PORT": port or free_port(), "WORLD_SIZE": size}
    return [python(RANK=rank, **meeting) for rank in started or range(size)]


def gathers(*backends):
    seen = [detect().launcher]
    for backend in backends:
        with anycomm.init(backend, timeout=90) as comm:
            ids = comm.all_gather(np.array(comm.rank)).tolist()
            seen.append([comm.backend, comm.rank, comm.local_rank, ids])
    return seen


def expected(launcher, size, *backends):
    ids = list(range(size))
    return [[launcher, *([backend, rank, rank, ids] for backend in backends)] for rank in ids]


def srun():
    step = {"SLURM_JOB_ID": os.getpid(), "SLURM_STEP_ID": 0, "SLURM_NTASKS": 2}
    step |= {"SLURM_STEP_NUM_NODES": 1, "SLURM_STEP_NODELIST": "localhost"}
    return [python(SLURM_PROCID=rank, SLURM_LOCALID=rank, **step) for rank in range(2)]


def paddle():
    module = [sys.executable, "-m", "paddle.distributed.launch"]
    where = ["--host", "127.0.0.1", "--master", f"127.0.0.1:{free_port()}"]
    return [["env", "POD_IP=127.0.0.1", *module, *where, "--nproc_per_node", 2]]


LAUNCHERS = {
    "anycomm": lambda: [[sys.executable, "-m", "anycomm", "run", "-n", 2]],
    "env": lambda: plain(2),
    "slurm": srun,
    "paddle": paddle,
}


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_starts_twice_under(launcher):
    seen = launched.values(LAUNCHERS[launcher](), gathers, None, "shm")
    assert seen == expected(launcher, 2, "shm", "shm")


def test_no_launcher_is_a_world_of_one():
    assert launched.values([python()], gathers, None) == expected("none", 1, "shm")


def test_every_backend_in_one_job_under_open_mpi():
    seen = launched.values([[*ranks.mpirun(2), sys.executable]], gathers, *ranks.CPU_BACKENDS)
    assert seen == expected("openmpi", 2, *ranks.CPU_BACKENDS)


def test_starts_under_mpich():
    mpiexec, interpreter = mpich()
    seen = launched.values([[*mpiexec, interpreter]], gathers, "shm", "mpi")
    assert seen == expected("mpich", 2, "shm", "mpi")


def fails_once():
    seen = gathers(None)
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        sys.exit(1)
    return seen


def test_torchrun_inside_mpirun_and_its_restart():
    flags = ["--nproc-per-node", 2, "--max-restarts", 1, "--master-addr", "127.0.0.1"]
    launcher = [*ranks.mpirun(1), *TORCHRUN, *flags, "--master-port", free_port()]
    assert launched.values([launcher], fails_once) == expected("torchrun", 2, "shm")


def refuses_mpi():
    return attempt(anycomm.init, "mpi", timeout=60), gathers("shm")[1][3]


@pytest.mark.parametrize("launcher", ["mpich", "env"])
def test_a_launcher_that_the_mpi_library_does_not_know_is_refused(launcher):
    lines = [[*mpich()[0], sys.executable]] if launcher == "mpich" else plain(2)
    seen = launched.values(lines, refuses_mpi)
    assert len(seen) == 2
    for (kind, _, text), ids in seen:
        assert (kind, ids) == ("BackendUnavailableError", [0, 1])
        assert "mpirun" in text


def test_one_host_needs_no_free_port():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        seen = launched.values(plain(2, port=taken.getsockname()[1]), gathers, None)
    assert seen == expected("env", 2, "shm")


def waits_in_vain(started):
    launched.together("up", started)
    return attempt(anycomm.init, "shm", timeout=2)


@pytest.mark.parametrize(("started", "absent"), [((0, 2), 1), ((1, 2), 0)])
def test_a_rank_that_never_starts_is_named(started, absent):
    seen = launched.values(plain(3, started=started), waits_in_vain, 2)
    assert [error[:2] for error in seen] == [["CommTimeoutError", [absent]]] * 2
    assert all(f"rank {absent}" in error[2] for error in seen)


def waits_for_ever():
    print("waiting", flush=True)
    anycomm.init("shm", timeout=float("inf"))


@pytest.mark.parametrize("rank", [0, 1])
def test_ctrl_c_ends_init(rank):
    with launched.start(plain(2, started=[rank]), waits_for_ever) as job:
        job.interrupt()
        assert job.wait(10) == [-signal.SIGINT]
        assert "KeyboardInterrupt" in job.output()


def waits_for_a_store():
    import torch.distributed  # noqa: F401

    waits_for_ever()


def test_ctrl_c_ends_the_wait_for_torchruns_store():
    agent = {"TORCHELASTIC_RUN_ID": "a", "TORCHELASTIC_USE_AGENT_STORE": "True"}
    with socket.create_server(("127.0.0.1", 0)) as mute:
        lines = plain(2, port=mute.getsockname()[1], started=[1])
        with launched.start(lines, waits_for_a_store, env=agent) as job:
            job.interrupt()
            assert job.wait(20) == [-signal.SIGINT], job.output()
