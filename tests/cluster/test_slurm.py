"""Jobs that srun starts, on a real Slurm."""

import json
import os
import signal
import sys

import numpy as np
import pytest

import anycomm
import launched
from cluster.slurm import slurm_cluster
from launch.test_launchers import mpich
from launched import attempt

pytestmark = pytest.mark.slow

# The backend, and srun's --mpi.
LIBRARIES = {
    "Open MPI": ("mpi", "pmix"),
    "MPICH": ("mpi", "pmi2"),
    "Gloo": ("torch-gloo", "none"),
}
LAST = 3


@pytest.fixture
def slurm():
    with slurm_cluster(2) as made:
        yield made


def two_by_two(slurm, library):
    """The backend, and the words that start Python twice on each node."""
    backend, plugin = LIBRARIES[library]
    srun = slurm.srun("--nodes=2", "--ntasks-per-node=2", f"--mpi={plugin}")
    return backend, [*srun, mpich()[1] if library == "MPICH" else sys.executable]


@pytest.mark.parametrize("library", LIBRARIES)
def test_doctor(slurm, library, tmp_path):
    backend, srun = two_by_two(slurm, library)
    doctor = ["-m", "anycomm", "doctor", "--backend", backend, "--json", tmp_path / "doctor.json"]
    with launched.commands([[*srun, *doctor]]) as job:
        assert job.wait() == [0], job.output()
    found = json.loads((tmp_path / "doctor.json").read_text())
    assert (found["healthy"], found["launcher"]) == (True, "slurm")
    assert [rank["host"] for rank in found["ranks"]] == ["alpha", "alpha", "beta", "beta"]
    assert [(each["backend"], each["status"]) for each in found["backends"]] == [
        (backend, "passed")
    ]


def one_length_differs(backend):
    errors = []
    for usual, odd in ((4, 8), (1 << 20, 1 << 21), (1 << 20, 4)):
        comm = anycomm.init(backend, timeout=90)
        errors.append(attempt(comm.all_reduce, np.ones(odd if comm.rank == LAST else usual)))
        comm.close()
    return errors


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_wrong_length_is_raised_at_that_call_and_kills_nobody(slurm, library):
    backend, srun = two_by_two(slurm, library)
    seen = launched.values([srun], one_length_differs, backend)
    assert [[error and error[:2] for error in errors] for errors in seen] == [
        [["MismatchError", [LAST]]] * 3
    ] * 4


def train(comm):
    for step in range(10):
        if (comm.rank, step) == (LAST, 5):
            print(f"rank {LAST} dies", flush=True)
            os.kill(os.getpid(), signal.SIGKILL)
        comm.all_reduce(np.zeros(1 << 20))


def one_rank_dies(backend):
    comm = anycomm.init(backend, timeout=90)
    return attempt(train, comm)


@pytest.mark.parametrize("library", ["MPICH", "Gloo"])
def test_a_killed_rank_is_named_by_the_others(slurm, library):
    backend, srun = two_by_two(slurm, library)
    with launched.start([srun], one_rank_dies, backend) as job:
        assert job.wait() == [128 + signal.SIGKILL], job.output()
        errors = [json.loads(file.read_text()) for file in job.folder.glob("*.value")]
        assert [error[:2] for error in errors] == [["PeerLostError", [LAST]]] * 3, job.output()


def test_a_killed_rank_ends_the_step_under_open_mpi(slurm):
    """The step may be cancelled before any other rank can speak."""
    backend, srun = two_by_two(slurm, "Open MPI")
    with launched.start([srun], one_rank_dies, backend) as job:
        assert job.wait(60) != [0]
        assert "rank 3 dies" in job.output()
