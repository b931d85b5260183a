"""The `torch-nccl` backend."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import ErrorType

from anycomm.plugin import Bootstrap, Buffer, Handle
from anycomm_torch._arrays import CudaEvent, TorchArrays, tensor_of
from anycomm_torch._group import NO_TIMEOUT, GroupBackend, Parts, copied, reduction_dtype
from anycomm_torch._options import options
from anycomm_torch._store import BootstrapStore

_ARRAYS = TorchArrays()

# A group reads these as it is built, so the program's own groups keep the program's values.
_VARIABLES = {
    # torch's threads would end the process on an error, or when a GPU is stuck.
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_DESYNC_DEBUG": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
    # They would poll the store, and after an error hold up every call for a minute.
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_PROPAGATE_ERROR": "0",
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "0",
    # `wait` would block the host, with no deadline.
    "TORCH_NCCL_BLOCKING_WAIT": "0",
    # A NaN is data like any other.
    "TORCH_NCCL_NAN_CHECK": "0",
}


@contextmanager
def _our_variables() -> Iterator[None]:
    before = {name: os.environ[name] for name in _VARIABLES if name in os.environ}
    os.environ.update(_VARIABLES)
    try:
        yield
    finally:
        for name in _VARIABLES.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


class _Enqueued:
    __slots__ = ("_backend", "_event")

    def __init__(self, backend: "Nccl") -> None:
        self._backend = backend
        self._event = CudaEvent(backend.device)

    def done(self) -> bool:
        done = self._event.done()
        self._backend.raise_if_failed()  # afterwards: a kernel also ends when it gives up
        return done


class Nccl(GroupBackend):
    stream_ordered = True
    _kind = "NCCL"
    _supported_ops = GroupBackend._supported_ops | {"reduce", "reduce_scatter"}

    def _connect(self, store: BootstrapStore, bootstrap: Bootstrap) -> Any:
        device = torch.device(str(self.device))
        settings = dist.ProcessGroupNCCL.Options()
        settings._timeout = NO_TIMEOUT
        settings.config.blocking = 1  # non-blocking mode has a timeout of its own
        with torch.cuda.device(device.index):
            self._barrier_buffer = _ARRAYS.empty((1,), "uint8", self.device)
            with _our_variables():
                group = dist.ProcessGroupNCCL(store, self.rank, self.size, settings)
            group.bound_device_id = device
            # A lazy group would connect inside some later call, when the bootstrap is gone.
            group.eager_connect_single_device(device)
        return group

    def _run(self, stream: int, start: Callable[..., Sequence[Any]], *args: Any) -> Handle:
        with _ARRAYS.using(self.device, stream):
            for work in start(*args):
                if work is not None:  # None is work that went on the current stream
                    work.wait()  # only makes the current stream wait for the group's own
            return _Enqueued(self)

    def _transfer(self, sends: Parts, recvs: Parts, tag: int = 0) -> Sequence[Any]:
        # NCCL has no tags, and outside one group a send waits for its receive.
        self._group._start_coalescing()
        try:
            super()._transfer(sends, recvs, 0)
        finally:
            work = self._group._end_coalescing()
        return [work]

    def raise_if_failed(self) -> None:
        if self._group is None:
            raise RuntimeError("the NCCL communicator was aborted")
        error = self._group.get_error()
        if error != ErrorType.SUCCESS:
            raise RuntimeError(f"NCCL failed with {error.name}; NCCL_DEBUG=WARN prints the cause")

    def barrier(self, stream: int, block: bool) -> Handle | None:
        # torch's own barrier blocks the host, with no deadline.
        how = options("Allreduce", "max")
        return self._run(stream, lambda: [self._group.allreduce([self._barrier_buffer], how)])

    def all_gather(self, x: Buffer, out: Buffer, stream: int, block: bool) -> Handle | None:
        arguments = tensor_of(out), tensor_of(x), options("Allgather")
        return self._run(stream, lambda: [self._group._allgather_base(*arguments)])

    def reduce_scatter(
        self, x: Buffer, out: Buffer, reduction: str, stream: int, block: bool
    ) -> Handle | None:
        dtype = reduction_dtype(x.dtype)
        arguments = tensor_of(out, dtype), tensor_of(x, dtype), options("ReduceScatter", reduction)
        return self._run(stream, lambda: [self._group._reduce_scatter_base(*arguments)])

    def reduce(
        self, x: Buffer, out: Buffer | None, reduction: str, root: int, stream: int, block: bool
    ) -> Handle | None:
        # torch only reduces in place, and NCCL writes on the root alone.
        how, place = options("Reduce", reduction, root), x if out is None else out
        dtype = reduction_dtype(x.dtype)
        return self._run(stream, lambda: [self._group.reduce([copied(place, x, dtype)], how)])

    def close(self) -> None:
        group, self._group = self._group, None
        if group is not None:
            group.shutdown()

    def abort(self) -> None:
        group, self._group = self._group, None
        if group is not None:
            with suppress(RuntimeError):
                group.abort()
