"""Ranks meet whatever each has been through: more inits, fewer, or some that failed."""

import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

import anycomm
import launched
import ranks
from anycomm._control import rendezvous
from anycomm._launch import spawn
from anycomm._launch.detect import detect
from anycomm._runtime import join
from hosts import ADDRESSES, CABLE, cluster
from launched import attempt, free_port, python

WORKER = """
import sys, anycomm
with anycomm.init("shm", timeout=60) as comm:
    comm.all_gather_object(sys.argv[1])
"""


def meets_fresh_workers(rank):
    """Twice on one port, once on another, and then with the ranks swapped."""
    seen, first, second = [], free_port(), free_port()
    meetings = {"a": (rank, first), "b": (rank, first), "c": (rank, second), "d": (1 - rank, first)}
    for name, (own, port) in meetings.items():
        os.environ.update(WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        os.environ["RANK"] = str(1 - own)
        with subprocess.Popen([sys.executable, "-c", WORKER, name]) as worker:
            os.environ["RANK"] = str(own)
            with anycomm.init("shm", timeout=60) as comm:
                seen.append(comm.all_gather_object("trainer")[1 - own])
        assert worker.returncode == 0
    return seen


@pytest.mark.parametrize("rank", [0, 1])
def test_a_long_lived_process_meets_fresh_ones(rank):
    assert launched.values([python()], meets_fresh_workers, rank) == [list("abcd")]


def wait_for(name):
    while not Path(os.environ["ANYCOMM_TEST_FOLDER"], name).exists():
        time.sleep(0.02)


def retries(backend, uses_mpi=False):
    """Each rank in turn fails twice alone, while the other is late. Then both come."""
    if uses_mpi:
        from mpi4py import MPI  # noqa: F401  (starting it waits for every rank)
    rank, seen = detect().rank, []
    for early in range(2):
        if rank == early:
            seen += [attempt(anycomm.init, backend, timeout=0.2)[0] for _ in range(2)]
            Path(os.environ["ANYCOMM_TEST_FOLDER"], f"{early}.failed").touch()
        wait_for(f"{early}.failed")
        with anycomm.init(backend, timeout=60) as comm:
            assert comm.all_gather_object(early) == [early] * 2
    return seen


def test_an_init_that_timed_out_on_one_rank_can_be_tried_again():
    job = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    seen = launched.values([python(RANK=rank, **job) for rank in range(2)], retries, "shm")
    assert seen == [["CommTimeoutError"] * 2] * 2


def test_so_can_one_whose_hosts_meet_through_mpi():
    with cluster() as hosts:
        flags = ["--allow-run-as-root", "--bind-to", "none", "--host", ",".join(ADDRESSES[:2])]
        flags += ["--prtemca", "plm_ssh_agent", hosts.remote_shell, "-n", 2]
        line = [*hosts.on(0), spawn.find_mpirun(), *flags, sys.executable]
        assert launched.values([line], retries, "mpi", True) == [["CommTimeoutError"] * 2] * 2


def in_quick_succession():
    seen = []
    for number in range(20):
        with anycomm.init("shm", timeout=60) as comm:
            seen.append(set(comm.all_gather_object(number)))
    return seen


def test_successive_inits_pair_in_order():
    assert ranks.values(in_quick_succession, 3) == [[{number} for number in range(20)]] * 3


def in_threads():
    """Rank 0 has three inits waiting before rank 1 makes its first."""
    seen = {}

    def meet(number):
        with anycomm.init("shm", timeout=60) as comm:
            seen[number] = comm.all_gather_object(number)

    first = os.environ["RANK"] == "0"
    threads = [threading.Thread(target=meet, args=(number,)) for number in range(3)]
    for number, thread in enumerate(threads if first else ()):
        thread.start()
        while len(join._waiting) <= number:
            time.sleep(0.005)
    launched.together("queued", 2)
    for number, thread in enumerate(threads):
        thread.join() if first else meet(number)
    return [seen[number] for number in range(3)]


def test_the_inits_of_several_threads_pair_in_order():
    job = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    seen = launched.values([python(RANK=rank, **job) for rank in range(2)], in_threads)
    assert seen == [[[0, 0], [1, 1], [2, 2]]] * 2


def through_torchs_store():
    """Rank 1 forgets its earlier inits, as a fresh process would have none."""
    import torch.distributed as dist

    os.environ["GLOO_SOCKET_IFNAME"] = CABLE
    dist.init_process_group("gloo")
    seen = retries("torch-gloo")
    if dist.get_rank() == 1:
        rendezvous._invitations.clear()
        sys.modules["anycomm_torch._rendezvous"]._read.clear()
    dist.barrier()
    with anycomm.init("torch-gloo", timeout=60) as comm:
        comm.barrier()
    dist.destroy_process_group()
    return seen


@pytest.mark.slow
def test_so_can_one_whose_hosts_meet_through_torchs_store():
    job = {"WORLD_SIZE": 2, "MASTER_ADDR": ADDRESSES[0], "MASTER_PORT": 29500}
    with cluster() as hosts:
        lines = [[*hosts.on(rank), *python(RANK=rank, **job)] for rank in range(2)]
        assert [len(errors) for errors in launched.values(lines, through_torchs_store)] == [2, 2]
