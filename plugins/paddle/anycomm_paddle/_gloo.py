"""The `paddle-gloo` backend."""

import ctypes
import os
import time
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from anycomm.plugin import Backend, Bootstrap, Buffer, Device, Transfer
from anycomm_paddle import _baseline, _exit, _pool, _sockets, _store
from anycomm_paddle._library import core, environment
from anycomm_paddle._pool import build_lock
from anycomm_paddle._tensors import rows_of, tensor_of

_COLLECTIVES = ("barrier", "all_gather", "broadcast", "all_reduce", "reduce", "gather", "scatter")
_OPS = {
    "sum": core.ReduceOp.SUM,
    "prod": core.ReduceOp.PRODUCT,
    "min": core.ReduceOp.MIN,
    "max": core.ReduceOp.MAX,
}
# Paddle reduces float16 wrongly, and ends the process on int16.
_DTYPES = ("int8", "uint8", "int32", "int64", "bfloat16", "float32", "float64")
# It can't reduce these. Their sums and products wrap to the same bits as the signed ones'.
_AS_SIGNED = {"uint32": "int32", "uint64": "int64"}
_LARGEST_GATHER = 1 << 16  # Paddle's gather copies the whole result twice, on every rank
_LONGEST_ABORT = 2.0  # seconds


def _scratch(nbytes: int, dtype: str = "uint8") -> Buffer:
    memory = np.empty(nbytes, np.uint8)
    return Buffer(memory.ctypes.data, nbytes, owner=memory, dtype=dtype)


def _copied(dst: Buffer, src: Buffer) -> Buffer:
    if dst.address != src.address:
        ctypes.memmove(dst.address, src.address, src.nbytes)
    return dst


def _operand(buffer: Buffer) -> Any:
    signed = _AS_SIGNED.get(buffer.dtype)
    return tensor_of(buffer.view(signed) if signed else buffer)


@cache
def _every_byte() -> int:
    # conda's and uv's Pythons have no os function for this. The flag is MFD_CLOEXEC.
    file: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"anycomm-bytes", 1)
    if file < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    os.write(file, bytes(range(256)))
    return file


def _writable(buffer: Buffer) -> bool:
    """Tests by having the kernel rewrite the first byte: read-only memory gives an error."""
    first = memoryview(buffer)[:1]
    try:
        os.preadv(_every_byte(), [first], first[0])
    except OSError:
        return False
    return True


class Gloo(Backend):
    blocking = True
    max_wait = 30.0  # Paddle ignores every timeout it is given

    def __init__(self, rank: int, size: int, device: Device, bootstrap: Bootstrap) -> None:
        super().__init__(rank, size, device, bootstrap)
        _exit.register_handlers_again()
        self._group_set = _pool.acquire("gloo", rank, device, bootstrap)
        # Left to itself, Gloo looks the host's name up. Across hosts the user may know better.
        chosen = None if bootstrap.one_host else os.environ.get("GLOO_SOCKET_IFNAME")
        self._interface = chosen or bootstrap.interface
        self._groups = self._group_set.groups
        self._threads_in_library: list[None] = []  # an item for each thread that is in Paddle
        self._aborted = False

    def _group(self, pair: tuple[int, int] | None = None) -> Any:
        """The process group for collectives, or for messages from one rank to another."""
        # Paddle tags a message with the group's count of calls, so a group that carries messages
        # must carry nothing else, and only one way.
        if pair not in self._groups:
            self._groups[pair] = self._call_library(self._build, pair)
        return self._groups[pair]

    def _build(self, pair: tuple[int, int] | None) -> Any:
        ranks = pair or range(self.size)
        with self._group_set.build("{}>{}".format(*pair) if pair else "all", ranks) as (store, gid):
            before = _sockets.open_sockets()
            trainer = os.environ.get("PADDLE_TRAINER_ID", str(self.rank))
            with environment({"GLOO_SOCKET_IFNAME": self._interface, "PADDLE_TRAINER_ID": trainer}):
                group = core.ProcessGroupGloo.create(store, ranks.index(self.rank), len(ranks), gid)
            opened = _sockets.open_sockets() - before
            self._group_set.connections += _sockets.with_endpoint_in(
                opened, store.get(_store.ALL_VALUES)
            )
        return group

    def _call_library(self, function: Callable[..., Any], *args: Any) -> Any:
        self._threads_in_library.append(None)
        try:
            if build_lock.locked():  # every call reads a table that building a group rearranges
                with build_lock:
                    pass
            if self._aborted:
                raise ConnectionError("the channel was aborted")
            return function(*args)
        except RuntimeError as error:
            if "TIMEOUT self_rank" in str(error):  # Paddle's message for a closed connection
                raise ConnectionError("a peer closed its Gloo connection") from error
            raise
        finally:
            self._threads_in_library.pop()

    def _call(self, method: str, *args: Any) -> None:
        self._call_library(getattr(self._group(), method), *args, True)

    def post(self, sends: Sequence[Transfer], recvs: Sequence[Transfer], stream: int) -> None:
        for buffer, peer in sends:
            self._call_library(self._group((self.rank, peer)).send, tensor_of(buffer), 1, True)
        for buffer, peer in recvs:
            self._call_library(self._group((peer, self.rank)).recv, tensor_of(buffer), 0, True)

    def close(self) -> None:
        self._group_set.release()

    def abort(self) -> bool:
        # A thread that comes back from Paddle while Python is exiting aborts the process.
        self._aborted = True
        limit = time.monotonic() + _LONGEST_ABORT
        self._group_set.disconnect()
        while self._threads_in_library and time.monotonic() < limit:
            time.sleep(0.005)
            self._group_set.disconnect()
        # Gloo waits minutes for a dead peer to connect. That build will fail, and touch no table.
        self._group_set.unlock()
        return not self._threads_in_library

    def supports(self, op: str, dtype: str, reduction: str | None, nbytes: int) -> bool:
        if op == "gather" and nbytes > _LARGEST_GATHER:
            return False
        if reduction in ("sum", "prod"):
            dtype = _AS_SIGNED.get(dtype, dtype)
        return op in _COLLECTIVES and (
            reduction is None or (dtype in _DTYPES and reduction in _OPS)
        )

    def barrier(self, stream: int, block: bool) -> None:
        self._call_library(self._group().barrier)

    def all_gather(self, x: Buffer, out: Buffer, stream: int, block: bool) -> None:
        self._call("all_gather_into_tensor", tensor_of(out), tensor_of(x))

    def broadcast(self, x: Buffer, root: int, stream: int, block: bool) -> None:
        if self.rank == root and not _writable(x):  # Gloo copies the root's buffer onto itself
            x = _copied(_scratch(x.nbytes), x)
        self._call("broadcast", tensor_of(x), root)

    # Paddle only reduces in place.

    def all_reduce(self, x: Buffer, out: Buffer, reduction: str, stream: int, block: bool) -> None:
        self._call("all_reduce", _operand(_copied(out, x)), _OPS[reduction])

    def reduce(
        self, x: Buffer, out: Buffer | None, reduction: str, root: int, stream: int, block: bool
    ) -> None:
        if out is None:  # Gloo leaves partial results in every rank's input
            out = _scratch(x.nbytes, x.dtype)
        self._call("reduce", _operand(_copied(out, x)), root, _OPS[reduction])

    def gather(self, x: Buffer, out: Buffer | None, root: int, stream: int, block: bool) -> None:
        if out is None:  # Paddle writes to it on every rank
            out = _scratch(x.nbytes * self.size)
        rows = [tensor_of(row) for row in rows_of(out, self.size)]
        self._call("gather", tensor_of(x), rows, root)

    def scatter(self, x: Buffer | None, out: Buffer, root: int, stream: int, block: bool) -> None:
        self._call("scatter_tensor", tensor_of(out), tensor_of(out if x is None else x), root)

    def baseline(
        self, op: str, x: Any, out: Buffer | None, reduction: str, root: int
    ) -> Callable[[], object] | None:
        if self.size == 1:
            return None  # Paddle's calls only warn in a group of one
        if op in ("all_to_all", "reduce_scatter") or (
            "reduce" in op and (x.dtype not in _DTYPES or reduction not in _OPS)
        ):
            return None
        calls = _baseline.Calls(self.rank, self.size, self._group, gloo=True)
        return calls.call(op, x, out, reduction, root)
