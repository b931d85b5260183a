"""What the core does for a stream-ordered backend that brings nothing but `post`.

The backends with planted bugs also show that the stand-in's tests can fail.
"""

import contextlib
import gc
import sys

import numpy as np
import pytest

import anycomm
import apart
import ranks
import standin
from anycomm.plugin import register
from gpu import plain_backend
from gpu.cases import Cases, device, eventually, faulted, new_stream, swap, values


@contextlib.contextmanager
def registered():
    register(plain_backend)
    with anycomm.init("shm", timeout=30) as host:
        yield host


case = Cases(2, registered, kernels=True, silent=True)


@contextlib.contextmanager
def connected(backend="plain"):
    with anycomm.init(backend, timeout=30) as comm:
        values(comm.all_gather(device([0])))
        values(swap(comm, device([0]))[0])
        yield comm


@case
@standin.slow_device()
def asynchronous_calls_run_aside(host):
    with connected() as comm, new_stream():
        if comm.rank == 1:
            host.barrier()
        work = comm.all_gather(device([comm.rank]), async_op=True)
        if comm.rank == 0:
            assert values(device([7])) == [7]  # its stream isn't waiting for the peer
            host.barrier()
        assert values(work.wait()) == [[0], [1]]


@case
def closed_channels_leave_their_streams_to_the_next(host):
    counts = []
    for _ in range(3):
        with connected() as comm:
            values(comm.all_gather(device([0]), async_op=True).wait())
        counts.append(standin.count("streams"))
    assert counts[0] == counts[2]


@case
def buffers_are_kept_until_the_work_is_done(host):
    gc.collect()
    before = standin.count("bytes")
    with connected() as comm:
        eventually(lambda: standin.count("bytes") == before)  # the first calls have let go
        with standin.slow_device():
            comm.all_gather(device(np.ones(1000)))
            assert standin.count("bytes") >= before + 12000
        values(device([0]))
        eventually(lambda: standin.count("bytes") <= before)


@case
def a_capture_is_refused(host):
    with connected() as comm, new_stream() as stream:
        x = device([1])
        stream.begin_capture()
        with pytest.raises(RuntimeError, match="this backend can't be captured"):
            comm.all_gather(x)
        stream.end_capture()
        assert values(comm.all_gather(x)) == [[1], [1]]


@case
def a_backend_that_ignores_its_stream_races(host):
    with (
        pytest.raises((anycomm.CommError, RuntimeError)),
        connected("onthedefaultstream") as comm,
        new_stream(),
        standin.slow_device(),
    ):
        values(comm.all_gather(device([1])))
    faulted("doesn't wait for")


test_plain_backend = case.tests(__file__)


def ungrouped():
    register(plain_backend)
    with pytest.raises(anycomm.CommTimeoutError), anycomm.init("ungrouped", timeout=90) as comm:
        comm.send(device([0]), 1) if comm.rank == 0 else comm.recv(device([0]), 0)
        comm.send(device([0]), 0) if comm.rank == 1 else comm.recv(device([0]), 1)
        values(swap(comm, device([1]), timeout=0.5)[0])
        comm.barrier()


def test_an_ungrouped_exchange_times_out():
    ranks.values(ungrouped, 2, env=standin.env(silent=True))


def wait_behind_a_kernel(folder):
    from anycomm._runtime import health

    health.STUCK_SECONDS = 0.3
    register(plain_backend)
    with connected("unabortable") as comm:
        if comm.rank == 1:
            apart.await_mark("enqueued", folder)
            comm.abort("out of cheese")
            sys.exit()
        gathered = comm.all_gather(device([1]))
        apart.mark("enqueued", folder)
        values(gathered)


def test_a_backend_that_cannot_abort_ends_the_process_with_the_diagnosis(tmp_path):
    stuck, _ = ranks.run(
        wait_behind_a_kernel, 2, tmp_path, env=standin.env(silent=True), deadline=60
    )
    assert stuck.status == 1
    assert "RemoteError: rank 1 aborted: out of cheese" in stuck.output
    assert "ending rank 0, because unabortable can't be interrupted in" in stuck.output
