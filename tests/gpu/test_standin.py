"""The stand-in catches the mistakes that it claims to, made straight on CuPy's binding."""

import contextlib
import ctypes
import os
import signal
import sys
import time
from types import SimpleNamespace

import numpy as np
import pytest

import ranks
import standin
from gpu.cases import Cases, device, faulted, new_stream

INT32, FLOAT32, SUM = 2, 7, 0


@contextlib.contextmanager
def setup():
    import cupy
    from cupy.cuda import nccl

    rank = ranks.my_rank()
    cupy.cuda.Device(rank).use()
    control = nccl.NcclCommunicator(2, unique_id(0), rank)
    made = iter(range(1, 100))

    @contextlib.contextmanager
    def comm(connected=True):
        new = nccl.NcclCommunicator(2, unique_id(next(made)), rank)
        if connected:
            x, y = device([0]), device([0])
            nccl.groupStart()
            new.send(x.data.ptr, 1, FLOAT32, 1 - rank, 0)
            new.recv(y.data.ptr, 1, FLOAT32, 1 - rank, 0)
            nccl.groupEnd()
            new.allReduce(x.data.ptr, x.data.ptr, 1, FLOAT32, SUM, 0)
            x.get()
        try:
            yield new
        finally:
            with new_stream():  # the default one may be stuck
                side = device([0])
                stream = cupy.cuda.get_current_stream()
                control.allReduce(side.data.ptr, side.data.ptr, 1, FLOAT32, SUM, stream.ptr)
                stream.synchronize()
            new.abort()

    yield SimpleNamespace(cupy=cupy, nccl=nccl, rank=rank, peer=1 - rank, comm=comm)


def unique_id(number):

    return f"{os.environ['ANYCOMM_JOB']}-{number}".encode().ljust(128)


def stays_busy(stream):
    time.sleep(0.05 * (not stream.done))
    return not stream.done


case = Cases(2, setup)


@case
def work_waits_until_the_host_does(t):
    pinned = np.frombuffer(t.cupy.cuda.alloc_pinned_memory(4), "float32", 1)
    pinned[0] = 0
    x = device([7])
    x.get(out=pinned, blocking=False)
    time.sleep(0.05)
    new_stream().synchronize()
    assert pinned[0] == 0
    t.cupy.cuda.Stream.null.synchronize()
    assert pinned[0] == 7


@case
def an_event_orders_two_streams(t):
    x, other = device([1, 2]), new_stream()
    other.wait_event(t.cupy.cuda.Stream.null.record())
    assert x.get(other).tolist() == [1, 2]


@case
def a_missing_wait_is_a_fault(t):
    x = t.cupy.empty(2, "float32")
    x.set(np.ones(2, "float32"))
    with pytest.raises(t.cupy.cuda.runtime.CUDARuntimeError, match="IllegalAddress"):
        x.get(new_stream())
    faulted("doesn't wait for memcpy")
    t.cupy.cuda.Device().synchronize()


@case
def a_new_block_belongs_to_its_stream(t):
    device([1])
    x = t.cupy.empty(1, "float32")
    with pytest.raises(t.cupy.cuda.runtime.CUDARuntimeError):
        x.get(new_stream())
    faulted("the stream that allocated")
    t.cupy.cuda.Device().synchronize()


@case
def bad_addresses_are_faults(t):
    runtime = t.cupy.cuda.runtime
    x = device([1])
    with t.cupy.cuda.Device(5):
        foreign = device([1])
    stale = device([1]).data.ptr
    for address, size, text in [
        (stale, 4, "freed"),
        (x.data.ptr, 5, "past its allocation"),
        (foreign.data.ptr, 4, "another device's"),
    ]:
        with pytest.raises(runtime.CUDARuntimeError):
            runtime.memsetAsync(address, 0, size, 0)
        faulted(text)
    assert standin.contexts() == [t.rank, 5]


@case
def a_free_in_the_allocating_streams_order_is_safe(t):
    with t.comm() as comm:
        total, before = device([0]), standin.count("bytes")
        x = device([1])
        comm.allReduce(x.data.ptr, total.data.ptr, 1, FLOAT32, SUM, 0)
        del x
        assert standin.count("bytes") == before
        assert total.get()[0] == 2


@case
def any_other_free_of_a_buffer_in_flight_is_a_fault(t):
    with t.comm() as comm:
        x, other = device([1]), new_stream()
        other.wait_event(t.cupy.cuda.Stream.null.record())
        comm.allReduce(x.data.ptr, x.data.ptr, 1, FLOAT32, SUM, other.ptr)
        del x
        faulted("freed while ncclAllReduce")
        other.synchronize()


@case
def sends_are_not_buffered(t):
    x, y = device([1]), device([0])
    with t.comm() as comm:
        comm.send(x.data.ptr, 1, FLOAT32, t.peer, 0)
        comm.recv(y.data.ptr, 1, FLOAT32, t.peer, 0)
        assert stays_busy(t.cupy.cuda.Stream.null)


@case
def the_first_message_blocks_the_host(t):
    x = device([t.rank])
    with t.comm(connected=False) as comm:
        time.sleep(0.1 * t.rank)
        called = time.monotonic()
        (comm.recv if t.rank else comm.send)(x.data.ptr, 1, FLOAT32, t.peer, 0)
        times = device([called if t.rank else -time.monotonic()], "float64")
        comm.allReduce(times.data.ptr, times.data.ptr, 1, 8, SUM, 0)
        assert times.get()[0] < 0  # the send returned after the receive was called
        assert x.get()[0] == 0


@case
def counts_and_types_must_match(t):
    x = device([1, 2])
    for count, dtype in [(1 + t.rank, FLOAT32), (1, (FLOAT32, INT32)[t.rank])]:
        with t.comm() as comm, pytest.raises(t.nccl.NcclError, match="INVALID_USAGE"):
            comm.allReduce(x.data.ptr, x.data.ptr, count, dtype, SUM, 0)
            while stays_busy(t.cupy.cuda.Stream.null):
                comm.check_async_error()


@case
def cupy_captures_and_replays(t):
    runtime = t.cupy.cuda.runtime
    with t.comm() as comm, new_stream() as stream:
        x, total = device([0]), device([0])
        stream.begin_capture()
        assert stream.is_capturing()
        scratch = t.cupy.empty_like(x)
        scratch.data.copy_from_device_async(x.data, x.nbytes, stream)
        comm.allReduce(scratch.data.ptr, total.data.ptr, 1, FLOAT32, SUM, stream.ptr)
        del scratch
        graph = stream.end_capture()
        for value in (1, 2):
            x.set(np.float32([value]))
            graph.launch(stream)
            assert total.get()[0] == 2 * value
        del graph

        stream.begin_capture(runtime.streamCaptureModeGlobal)
        with pytest.raises(runtime.CUDARuntimeError, match="CaptureUnsupported"):
            runtime.malloc(4)
        with pytest.raises(runtime.CUDARuntimeError, match="CaptureInvalidated"):
            stream.end_capture()
        assert not stream.is_capturing()


@case
def kernels_are_refused(t):
    with pytest.raises(RuntimeError, match=standin.NO_KERNEL):
        device([1]) + 1


test_standin = case.tests(__file__)


def read_a_device_address():
    x = device([1])
    return ctypes.string_at(x.data.ptr, 4)


def test_the_host_cannot_read_device_memory():
    [outcome] = ranks.run(read_a_device_address, 1, env=standin.env())
    assert outcome.status in (-signal.SIGSEGV, -signal.SIGBUS)


def test_it_loads_nothing_until_cupy_is_imported():
    program = "import anycomm; print(open('/proc/self/maps').read())"
    result = ranks.command([sys.executable, standin.HERE, sys.executable, "-c", program])
    assert result.returncode == 0, result.stderr
    assert "python" in result.stdout
    assert str(standin.build()) not in result.stdout
