"""The CuPy array adapter, on the stand-in."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import standin
from anycomm._dtypes import DTYPES
from anycomm.plugin import Buffer, Device
from gpu.cases import Cases, device, eventually, new_stream

GPU = Device("cuda:3")


@contextlib.contextmanager
def setup():
    from anycomm_cupy._arrays import CupyArrays

    arrays = CupyArrays()
    assert (arrays.device_count("cuda"), arrays.device_count("xpu")) == (8, 0)
    assert not standin.contexts()
    arrays.bind(GPU)
    yield arrays


def buffer(array):
    if isinstance(array, np.ndarray):
        return Buffer(array.ctypes.data, array.nbytes, owner=array)
    return Buffer(array.data.ptr, array.nbytes, owner=array, dtype=array.dtype.name, device=GPU)


case = Cases(1, setup)


@case
def every_dtype_is_made_and_exported(arrays):
    for dtype in DTYPES:
        x = arrays.empty((2, 3), dtype, GPU)
        assert (x.shape, x.dtype.name, x.device.id) == ((2, 3), dtype, 3)
        assert arrays.export(x).__dlpack__(stream=-1)
    assert arrays.export(x[::-1]) is None
    with pytest.raises(TypeError, match="live on a GPU"):
        arrays.empty((1,), "int8", Device("cpu"))


@case
def copies_follow_the_current_stream(arrays):
    source, result = np.arange(4, dtype="int32"), np.zeros(4, "int32")
    with new_stream():
        x, y = arrays.empty((4,), "int32", GPU), arrays.empty((4,), "int32", GPU)
        before = standin.count("synchronize")
        arrays.copy(buffer(x), buffer(source))
        source[:] = -1
        arrays.assign(y, x)
        assert standin.count("synchronize") == before
        arrays.copy(buffer(result), buffer(y))
    assert result.tolist() == [0, 1, 2, 3]


@case
def pinned_memory_is_settled_on_return(arrays):
    import cupy

    pinned = np.frombuffer(cupy.cuda.alloc_pinned_memory(8), "float32", 2)
    pinned[:] = 5
    x = device([0, 0])
    arrays.copy(buffer(x), buffer(pinned))
    pinned[:] = 6
    arrays.copy(buffer(pinned), buffer(x))
    assert pinned.tolist() == [5, 5]


@case
def using_gives_back_a_stream_chosen_by_use(arrays):
    import cupy

    mine, other = new_stream().use(), arrays.new_stream(GPU)
    for stream in (other, 0, mine.ptr):
        with arrays.using(GPU, stream):
            assert arrays.current_stream(GPU) == stream
        assert cupy.cuda.get_current_stream() is mine
    cupy.cuda.Stream.null.use()


@case
def an_event_orders_another_stream(arrays):
    x, other = device([4]), new_stream()
    event = arrays.record(GPU)
    event.order(other.ptr)
    assert x.get(other)[0] == 4
    assert event.done()


@case
def events_are_reused(arrays):
    arrays.record(GPU)
    before = standin.count("events")
    for _ in range(100):
        arrays.record(GPU)
    assert standin.count("events") == before


@case
def a_failed_device_is_not_read_as_busy(arrays):
    event = arrays.record(GPU)
    standin.fail("query", 719)
    with pytest.raises(RuntimeError, match="LAUNCH_FAILED"):
        eventually(event.done)


@case
def without_a_compiler_the_host_reduces(arrays):
    x = device([1])
    assert arrays.reduce(buffer(x), buffer(device([2])), "sum") is False
    assert x.get()[0] == 1


@case
def a_new_thread_touches_no_other_device(arrays):
    def work():
        with arrays.using(GPU, arrays.new_stream(GPU)):
            arrays.empty((1,), "int8", GPU)
            arrays.record(GPU).order(0)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(work).result()
    assert standin.contexts() == [3]


@case
def the_callers_device_is_kept(arrays):
    import cupy

    assert arrays.empty((1,), "int8", Device("cuda:1")).device.id == 1
    assert cupy.cuda.Device().id == 3


test_adapter = case.tests(__file__)
