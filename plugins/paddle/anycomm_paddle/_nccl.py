"""The `paddle-nccl` backend: the shared channel, on the NCCL that Paddle brings."""

from typing import Any

from anycomm.plugin import BackendUnavailableError, Bootstrap, Buffer, Device
from anycomm_nccl.backend import NcclBackend
from anycomm_paddle import _baseline, _cuda, _exit, _pool
from anycomm_paddle._library import core

_NO_TIMEOUT_MS = 2**31 - 1  # Paddle only uses it to trace
_DTYPES = ("int8", "uint8", "int32", "int64", "float16", "bfloat16", "float32", "float64")


class Nccl(NcclBackend):
    arrays = "paddle"

    def _load_library(self) -> None:
        _exit.register_handlers_again()
        try:
            core.nccl_version()  # Paddle looks in FLAGS_nccl_dir, at its first call into NCCL
        except RuntimeError as error:
            raise BackendUnavailableError(f"Paddle can't load NCCL: {error}") from None

    def _new_baseline(self, bootstrap: Bootstrap) -> "_Baseline":
        return _Baseline(self.rank, self.size, self.device, bootstrap)


class _Baseline:
    """Paddle's ProcessGroupNCCL. Nothing can stop its kernels: `shutdown` waits for them."""

    def __init__(self, rank: int, size: int, device: Device, bootstrap: Bootstrap) -> None:
        self._group_set = group_set = _pool.acquire("nccl", rank, device, bootstrap)
        if not group_set.groups:
            _cuda.bind(device)  # the group takes Paddle's current device
            with group_set.build("all", range(size)) as (store, gid):
                group = core.ProcessGroupNCCL.create(store, rank, size, gid, _NO_TIMEOUT_MS)
                group.eager_connect()  # while the store is open
            group_set.groups[None] = group
        self._calls = _baseline.Calls(rank, size, lambda _: group_set.groups[None], gloo=False)

    def call(
        self, op: str, x: Any, out: Buffer | None, reduction: str, root: int
    ) -> _baseline.Call | None:
        if "reduce" in op and x.dtype not in _DTYPES:
            return None
        return self._calls.call(op, x, out, reduction, root)

    def close(self) -> None:
        self._group_set.release()

    def abort(self) -> None:
        self._group_set.disconnect()
