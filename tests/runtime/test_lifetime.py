"""Work and communicators keep what they need, and nothing more."""

import gc
import os
import resource
import threading
import time
import weakref
from pathlib import Path

import numpy as np
import pytest

import anycomm
import ranks


def resources():
    gc.collect()
    return {
        "descriptors": len(os.listdir("/proc/self/fd")),
        "threads": len(os.listdir("/proc/self/task")),
        "mappings": Path("/proc/self/maps").read_text().count("memfd:anycomm"),
        "megabytes": int(Path("/proc/self/statm").read_text().split()[1]) / 256,
    }


def split_often(backend, count):
    with anycomm.init(backend) as comm:
        for turn in range(count + 20):
            if turn == 20:
                before = resources()
            with comm.split(0, key=-comm.rank) as child:
                assert child.all_reduce(np.ones(3)).tolist() == [2, 2, 2]
        return {name: value - before[name] for name, value in resources().items()}


@pytest.mark.parametrize(
    "backend",
    [pytest.param(b, marks=[pytest.mark.slow] * (b != "shm")) for b in ranks.CPU_BACKENDS],
)
def test_a_thousand_splits_leak_nothing(backend):
    for growth in ranks.values(split_often, 2, backend, 1000, deadline=500):
        assert growth.pop("megabytes") < 8
        assert all(value <= 0 for value in growth.values()), growth


def init_often():
    for turn in range(12):
        if turn == 2:
            before = resources()
        with anycomm.init("shm") as comm:
            comm.barrier()
    time.sleep(0.3)
    return {name: value - before[name] for name, value in resources().items()}


def test_closing_a_job_releases_it():
    for growth in ranks.values(init_often, 2):
        assert max(growth["descriptors"], growth["threads"], growth["mappings"]) <= 0, growth


def drop_the_handle(backend):
    with anycomm.init(backend) as comm:
        x = np.full(1 << 20, comm.rank + 1.0)
        alive = weakref.ref(x)
        out = np.zeros_like(x)
        if comm.rank == 1:
            time.sleep(0.3)
        comm.all_reduce(x, out=out, async_op=True)
        del x
        limit = time.monotonic() + 30
        while alive() is not None and time.monotonic() < limit:  # with no call into anycomm
            time.sleep(0.01)
        return alive() is None, float(out.min()), float(out.max())


@pytest.mark.parametrize("backend", ranks.CPU_BACKENDS)
def test_dropped_work_finishes_by_itself_and_then_frees_its_arrays(backend):
    assert ranks.values(drop_the_handle, 2, backend) == [(True, 3.0, 3.0)] * 2


def gather_columns(backend):
    """Four calls are in flight at a time, on strided arrays of 1 MiB."""

    def column(*shape):
        return np.ones((*shape, 2), "int32")[..., 0]

    def four_calls(turn):
        for at, (x, _) in enumerate(arrays):
            x[:] = 100 * turn + 10 * at + comm.rank
        works = [comm.all_gather(x, out=out, async_op=True) for x, out in arrays]
        for at, work in enumerate(works):
            assert all((row == 100 * turn + 10 * at + r).all() for r, row in enumerate(work.wait()))

    with anycomm.init(backend) as comm:
        arrays = [(column(1 << 18), column(2, 1 << 18)) for _ in range(4)]
        four_calls(0)
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        for turn in range(1, 11):
            four_calls(turn)
        new_pages = resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before
        before = resources()["megabytes"]
        for megabytes in range(10, 61, 5):
            comm.broadcast(column(megabytes << 18), 0)
        return new_pages, resources()["megabytes"] - before


def test_copies_of_strided_arrays_reuse_a_bounded_memory():
    for new_pages, megabytes_kept in ranks.values(gather_columns, 2, "mpi"):
        assert new_pages < 3072, "the copies of one turn take that many"
        assert megabytes_kept < 80


def use_threads():
    with anycomm.init("shm") as comm:
        groups = [comm.split(0) for _ in range(3)]
        totals = {}

        def work(group, step):
            works = [group.all_reduce(np.full(2000, step), async_op=True) for _ in range(50)]
            waiter = threading.Thread(target=lambda: [work.wait() for work in works])
            waiter.start()
            blocking = sum(group.all_reduce(np.full(1, step))[0] for _ in range(50))
            waiter.join()
            totals[step] = int(blocking + sum(work.wait()[-1] for work in works))

        threads = [threading.Thread(target=work, args=(g, at + 1)) for at, g in enumerate(groups)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        return totals


def test_threads_may_each_use_a_communicator_and_wait_for_anothers_work():
    assert ranks.values(use_threads, 2) == [{1: 200, 2: 400, 3: 600}] * 2


def import_little():
    import sys

    with anycomm.init("shm") as comm:
        comm.all_gather_object(np.ones(2))
    heavy = {"torch", "paddle", "cupy", "mpi4py", "typer", "rich", "ml_dtypes"}
    return sorted(heavy.intersection(sys.modules))


def test_shm_imports_no_framework():
    assert ranks.values(import_little, 2) == [[], []]
