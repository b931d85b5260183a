"""The `torch-nccl` backend, and the ProcessGroupNCCL that benchmarks compare it with."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
import torch.distributed as dist

from anycomm.plugin import Bootstrap, Buffer, Device
from anycomm_nccl.backend import NcclBackend
from anycomm_torch._baseline import array_call, as_process_group, object_call
from anycomm_torch._options import NO_TIMEOUT
from anycomm_torch._store import BootstrapStore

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
    # The warning would be about a benchmark's sends, which no user wrote.
    "TORCH_NCCL_SHOW_EAGER_INIT_P2P_SERIALIZATION_WARNING": "0",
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


class Nccl(NcclBackend):
    arrays = "torch"

    def _new_baseline(self, bootstrap: Bootstrap) -> "TorchBaseline":
        return TorchBaseline(self.rank, self.size, self.device, bootstrap)


class TorchBaseline:
    def __init__(self, rank: int, size: int, device: Device, bootstrap: Bootstrap) -> None:
        settings = dist.ProcessGroupNCCL.Options()
        settings._timeout = NO_TIMEOUT
        # NCCL obeys this variable whatever torch asks for, and torch must then know to wait.
        settings.config.blocking = int(os.environ.get("NCCL_COMM_BLOCKING") != "0")
        self._store = BootstrapStore(bootstrap)
        with self._store.connecting(), torch.cuda.device(device.index):
            with _our_variables():
                self._library = dist.ProcessGroupNCCL(self._store, rank, size, settings)
            self._library.bound_device_id = torch.device(str(device))
            # A lazy group would connect inside some later call, outside the bootstrap's deadline.
            self._library.eager_connect_single_device(self._library.bound_device_id)
        self._group = as_process_group(self._library, "NCCL", device)

    def call(
        self, op: str, x: Any, out: Buffer | None, reduction: str, root: int
    ) -> Callable[[], object] | None:
        if op.endswith("_object"):
            return object_call(self._group, op, x, root)
        return array_call(self._group, op, x, out, reduction, root)

    def close(self) -> None:
        self._library.shutdown()

    def abort(self) -> None:
        with suppress(RuntimeError):
            self._library.abort()
