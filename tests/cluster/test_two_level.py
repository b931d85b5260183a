"""Two levels on real hosts: what crosses the cable, and deaths at either level."""

import os
import signal
import threading
from pathlib import Path

import numpy as np
import pytest

import anycomm
import launched
from hosts import CABLE, cluster
from launched import attempt

NBYTES = 6 << 20
PLACES = [0, 1, 0, 1, 0]


def sent_bytes():
    line = next(line for line in Path("/proc/net/dev").read_text().splitlines() if CABLE in line)
    return int(line.split()[9])


def traffic(backend):
    """What leaves this rank's host in each call, as a multiple of a rank's input."""
    x = np.ones(NBYTES // 20 * 5, np.float32)
    seen = {}
    with anycomm.init(backend, timeout=90) as comm:
        calls = {
            "all_reduce": lambda: comm.all_reduce(x),
            "reduce": lambda: comm.reduce(x, root=3),
            "broadcast": lambda: comm.broadcast(x, 2),
            "all_gather": lambda: comm.all_gather(x),
            "reduce_scatter": lambda: comm.reduce_scatter(x.reshape(5, -1)),
            "broadcast_object": lambda: comm.broadcast_object({"x": x}, 2),
            "all_gather_object": lambda: comm.all_gather_object({"x": x}),
        }
        for name, call in calls.items():
            before = sent_bytes()
            comm.barrier()
            call()
            comm.barrier()
            seen[name] = (sent_bytes() - before) / x.nbytes
            comm.barrier()
    return seen


@pytest.mark.parametrize(
    "backend",
    [
        "mpi",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("torch-gloo", "paddle-gloo")),
    ],
)
def test_a_block_crosses_once(backend):
    least = {
        "all_reduce": (1, 1),
        "reduce": (1, 0),
        "broadcast": (1, 0),
        "all_gather": (3, 2),
        "reduce_scatter": (2 / 5, 3 / 5),
        "broadcast_object": (1, 0),
        "all_gather_object": (3, 2),
    }
    with cluster() as hosts:
        seen = launched.values(hosts.job(backend, PLACES), traffic, backend)
    for name, both in least.items():
        assert [own[name] for own in seen[:2]] == pytest.approx(both, rel=0.1, abs=0.05), name


def lose(backend, victim, count):
    x = np.zeros(count, np.float32)
    comm = anycomm.init(backend, timeout=90)
    comm.all_reduce(x)
    if comm.rank == victim:
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGKILL)).start()
    while not (error := attempt(comm.all_reduce, x)):
        pass
    comm.close()
    print(f"rank {comm.rank} saw {error[0]} {error[1]}", flush=True)


@pytest.mark.parametrize(
    ("backend", "victim", "count"),
    [
        ("torch-gloo", 2, NBYTES),
        *(
            pytest.param(backend, victim, count, marks=pytest.mark.slow)
            for backend in ("torch-gloo", "paddle-gloo")
            for victim, count in ((1, NBYTES), (1, 4), (3, NBYTES), (4, 4))
        ),
    ],
)
def test_a_death_is_named(backend, victim, count):
    """Ranks 0 and 1 speak for their hosts in a small call, and all own segments of a large one."""
    places = PLACES if victim > 2 else PLACES[:3]
    with (
        cluster() as hosts,
        launched.start(hosts.plain(places), lose, backend, victim, count) as job,
    ):
        statuses = job.wait()
        for rank in set(range(len(places))) - {victim}:
            assert f"rank {rank} saw PeerLostError [{victim}]" in job.output()
            assert statuses[rank] == 0, job.output()
