"""The GPU tests can fail: each case here plants a bug in the product, and runs one of them."""

import contextlib

import pytest

import anycomm
import standin
from anycomm._arrays.device_staging import DeviceStaging
from gpu import test_streams
from gpu.cases import Cases, connected, device, faulted, swap

case = Cases(2, kernels=True)


@contextlib.contextmanager
def sabotaged(target, **replacements):
    with connected() as comm, pytest.MonkeyPatch.context() as patch:
        for name, replacement in replacements.items():
            patch.setattr(target, name, replacement)
        yield comm


@case
def an_ungrouped_exchange(_):
    from cupy.cuda import nccl

    with (
        pytest.raises(anycomm.CommTimeoutError),
        sabotaged(nccl, groupStart=lambda: None, groupEnd=lambda: None) as comm,
    ):
        swap(comm, device([1]), timeout=0.5)[0].get()
        comm.barrier()


@case
def a_removed_stream_wait(_):
    from anycomm_cupy._cuda import Event

    with sabotaged(Event, order=lambda self, stream: None) as comm, standin.slow_device():
        with pytest.raises(RuntimeError, match="IllegalAddress"):
            test_streams.wait_orders_another_stream(comm)
        faulted("doesn't wait for")


@case
def a_buffer_freed_early(_):
    with sabotaged(DeviceStaging, completion=lambda self: None) as comm, standin.slow_device():
        with pytest.raises(RuntimeError, match="IllegalAddress"):
            test_streams.buffers_outlive_a_dropped_work(comm)
        faulted("freed while")


test_sabotage = case.tests(__file__)
