"""Which of MPI's calls get device memory.

Simulated: this MPI is not CUDA-aware, but it can read the stand-in's memory, and strict_cuda.c
watches its calls.
"""

import ctypes
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

import anycomm
import launched
import ranks
import standin
from anycomm import _arrays, _introspect
from gpu.cases import device
from hosts import cluster

BLOCKING = ["Bcast", "Allgather", "Alltoall", "Gather", "Scatter"]
MESSAGES = ["Isend", "Irecv"]


@pytest.fixture(scope="module")
def env(tmp_path_factory):
    library = tmp_path_factory.mktemp("strict") / "strict_cuda.so"
    source = Path(__file__).with_name("strict_cuda.c")
    compiler = os.environ.get("CC", "cc")
    subprocess.run([compiler, "-shared", "-fPIC", source, "-ldl", "-o", library], check=True)
    return {**standin.env(kernels=True, host_visible=True), "LD_PRELOAD": str(library)}


def every_collective(comm, make, async_op):
    rank, size = comm.rank, comm.size
    grid = np.arange(size * size * 3).reshape(size, size, 3)

    def check(expected, method, *args, path="native", **options):
        result = method(*args, async_op=async_op, **options)
        result = result.wait() if async_op else result
        assert result is expected is None or np.array_equal(_arrays.to_numpy(result), expected)
        assert path is None or _introspect.last_path(comm) == path

    check(grid, comm.all_gather, make(grid[rank]))
    rows = make(grid * (np.arange(size) == rank)[:, None, None])
    check(grid, comm.all_gather, rows[rank], out=rows)
    check(grid[:, rank], comm.all_to_all, make(grid[rank]))
    check(grid.sum(0), comm.all_reduce, make(grid[rank]), path=None)
    check(grid.sum(0)[rank], comm.reduce_scatter, make(grid[rank]), path=None)
    for root in range(size):
        mine = make(grid[rank])
        check(grid if rank == root else None, comm.gather, mine, root)
        check(grid[root, rank], comm.scatter, mine, root, out=make(grid[0, 0]))
        check(grid[root], comm.broadcast, mine, root)


def job(backend, unaware=()):
    """The calls that got device memory: in async collectives, and then in blocking ones."""
    import cupy  # noqa: F401 - or init would import torch and Paddle, to look for a GPU

    from anycomm_mpi import _as_messages, _library

    strict, found = ctypes.CDLL(os.environ["LD_PRELOAD"]), []
    strict.strict_start(_library.start().__file__.encode(), standin.library()._name.encode())
    _library.cuda_aware = lambda: ranks.my_rank() not in unaware
    _as_messages._PEERS_AT_ONCE = 2  # so that a few ranks take several rounds
    with anycomm.init(backend, device="cuda", timeout=90) as comm:
        usual = np.float32 if comm.rank in unaware else device
        for async_op in (True, False):
            for make in (usual, np.float32 if comm.rank % 2 else usual):
                every_collective(comm, make, async_op)
            counts = {n: ctypes.c_int.in_dll(strict, f"strict_{n}") for n in MESSAGES + BLOCKING}
            found.append([name for name, count in counts.items() if count.value])
    assert not standin.take_faults()
    return found


@pytest.mark.parametrize("size", [3, pytest.param(5, marks=pytest.mark.slow)])
def test_async_collectives_are_messages_and_blocking_ones_are_mpis_own(env, size):
    """The last rank's library is not CUDA-aware, yet it must take the others' routes."""
    found = ranks.values(job, size, "mpi", [size - 1], env=env)
    assert found == [[MESSAGES, MESSAGES + BLOCKING]] * (size - 1) + [[[], []]]


def test_the_same_holds_across_hosts(env):
    """One host has two ranks, but device memory keeps them all to one level."""
    with cluster() as hosts:
        found = launched.values(hosts.mpirun([0, 1, 0]), job, "mpi", [2], env=env)
    assert found == [[MESSAGES, MESSAGES + BLOCKING]] * 2 + [[[], []]]
