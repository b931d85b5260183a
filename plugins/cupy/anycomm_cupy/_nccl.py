"""The `cupy-nccl` backend."""

import ctypes
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, final

import cupy
from cupy.cuda import nccl, runtime

from anycomm.plugin import Backend, BackendUnavailableError, Bootstrap, Buffer, Device, Transfer
from anycomm_cupy._cuda import Event, on_device

# nccl.h's numbers.
_TYPES = {
    "int8": 0,
    "uint8": 1,
    "int32": 2,
    "uint32": 3,
    "int64": 4,
    "uint64": 5,
    "float16": 6,
    "float32": 7,
    "float64": 8,
    "bfloat16": 9,
}
_REDUCTIONS = {"sum": 0, "prod": 1, "max": 2, "min": 3, "avg": 4}
_BYTE = _TYPES["uint8"]
_MOVES = ("barrier", "all_gather", "all_to_all", "broadcast", "gather", "scatter")
_REDUCES = ("all_reduce", "reduce_scatter", "reduce")

_Call = tuple[Any, ...]
"""A function and all its arguments except the last, which is the stream."""


@final
class _Enqueued:
    __slots__ = ("_backend", "_event")

    def __init__(self, backend: "CupyNccl", event: Event) -> None:
        self._backend = backend
        self._event = event

    def done(self) -> bool:
        # A kernel that fails ends too, so look for the error after the event.
        done = self._event.done()
        self._backend.raise_if_failed()
        return done


class CupyNccl(Backend):
    """One NCCL communicator.

    `split` is inherited, and starts from a new id: ncclCommSplit can deadlock while the parent
    has work in flight.
    """

    stream_ordered = True
    arrays = "cupy"

    def __init__(self, rank: int, size: int, device: Device, bootstrap: Bootstrap) -> None:
        super().__init__(rank, size, device, bootstrap)
        self._index = device.index
        self._comm: Any = None
        if not nccl.available:
            cuda = runtime.runtimeGetVersion() // 1000
            raise BackendUnavailableError(
                f"CuPy could not load NCCL (pip install nvidia-nccl-cu{cuda})"
            )
        if size == 1:
            return
        if os.environ.get("NCCL_COMM_BLOCKING") == "0":
            raise BackendUnavailableError(
                "CuPy's binding can't drive a non-blocking communicator; unset NCCL_COMM_BLOCKING"
            )
        with on_device(self._index):
            self._barrier_buffer = runtime.malloc(1)  # a barrier is an all_reduce of this byte
            unique = bootstrap.all_gather(_new_id() if rank == 0 else b"")[0]
            self._comm = _checked(nccl.NcclCommunicator, size, _as_id(unique), rank)
        # Collecting it calls ncclCommDestroy, which can block at exit, and in a forked child
        # would stop the parent's proxy. Only close and abort may end it.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._comm))

    def close(self) -> None:
        comm, self._comm = self._comm, None
        if comm is not None:
            self._end(comm, comm.destroy)

    def abort(self) -> None:
        comm, self._comm = self._comm, None
        if comm is not None:
            self._end(comm, comm.abort)

    def _end(self, comm: Any, end: Callable[[], None]) -> None:
        with on_device(self._index):
            end()
            ctypes.pythonapi.Py_DecRef(ctypes.py_object(comm))
            # After a fault on the device this fails, like every other CUDA call.
            with suppress(runtime.CUDARuntimeError):
                runtime.free(self._barrier_buffer)

    def raise_if_failed(self) -> None:
        comm = self._comm
        if comm is None:
            raise RuntimeError("the NCCL communicator was aborted")
        _checked(comm.check_async_error)

    def supports(self, op: str, dtype: str, reduction: str | None, nbytes: int) -> bool:
        return op in _MOVES or (op in _REDUCES and dtype in _TYPES)

    def post(self, sends: Sequence[Transfer], recvs: Sequence[Transfer], stream: int) -> _Enqueued:
        return self._enqueue(self._post(sends, recvs), stream)

    def barrier(self, stream: int, block: bool) -> _Enqueued:
        return self._enqueue(self._barrier(), stream)

    def all_gather(self, x: Buffer, out: Buffer, stream: int, block: bool) -> _Enqueued:
        return self._enqueue(self._all_gather(x, out), stream)

    def all_to_all(self, x: Buffer, out: Buffer, stream: int, block: bool) -> _Enqueued:
        return self._enqueue(self._post(self._rows(x), self._rows(out)), stream)

    def broadcast(self, x: Buffer, root: int, stream: int, block: bool) -> _Enqueued:
        return self._enqueue(self._broadcast(x, root), stream)

    def gather(
        self, x: Buffer, out: Buffer | None, root: int, stream: int, block: bool
    ) -> _Enqueued:
        return self._enqueue(self._post([(x, root)], self._rows(out)), stream)

    def scatter(
        self, x: Buffer | None, out: Buffer, root: int, stream: int, block: bool
    ) -> _Enqueued:
        return self._enqueue(self._post(self._rows(x), [(out, root)]), stream)

    def all_reduce(
        self, x: Buffer, out: Buffer, reduction: str, stream: int, block: bool
    ) -> _Enqueued:
        return self._enqueue(_reducing(self._comm.allReduce, x, out, reduction), stream)

    def reduce_scatter(
        self, x: Buffer, out: Buffer, reduction: str, stream: int, block: bool
    ) -> _Enqueued:
        return self._enqueue(_reducing(self._comm.reduceScatter, x, out, reduction), stream)

    def reduce(
        self, x: Buffer, out: Buffer | None, reduction: str, root: int, stream: int, block: bool
    ) -> _Enqueued:
        return self._enqueue((*_reducing(self._comm.reduce, x, out, reduction), root), stream)

    def baseline(
        self, op: str, x: Any, out: Buffer | None, reduction: str, root: int
    ) -> Callable[[], object] | None:
        if self._comm is None or op.endswith("_object"):
            return None
        comm, after, before = self._comm, (self.rank + 1) % self.size, (self.rank - 1) % self.size
        into: Any = x if out is None else out
        if op in _REDUCES and x.dtype not in _TYPES:
            return None
        calls: dict[str, Callable[[], _Call]] = {
            "barrier": self._barrier,
            "all_gather": lambda: self._all_gather(x, into),
            "all_to_all": lambda: self._post(self._rows(x), self._rows(out)),
            "broadcast": lambda: self._broadcast(into if x is None else x, root),
            "gather": lambda: self._post([(x, root)], self._rows(out) * (self.rank == root)),
            "scatter": lambda: self._post(self._rows(x) * (self.rank == root), [(into, root)]),
            "all_reduce": lambda: _reducing(comm.allReduce, x, into, reduction),
            "reduce_scatter": lambda: _reducing(comm.reduceScatter, x, into, reduction),
            "reduce": lambda: (*_reducing(comm.reduce, x, into, reduction), root),
            "send": lambda: (comm.send, x.address, x.nbytes, _BYTE, root),
            "recv": lambda: (comm.recv, into.address, into.nbytes, _BYTE, root),
            "sendrecv": lambda: self._post([(x, after)], [(into, before)]),
        }
        if op not in calls:
            return None
        stream = cupy.cuda.get_current_stream(self._index)
        function, *arguments = calls[op]()
        call = partial(function, *arguments, stream.ptr)
        vars(call)["buffers"] = (x, out)  # the arguments are only addresses
        return (lambda: (call(), stream.synchronize())) if op == "barrier" else call

    def _enqueue(self, call: _Call, stream: int) -> _Enqueued:
        with on_device(self._index):
            _checked(*call, stream)
            return _Enqueued(self, Event(self._index, stream))

    def _post(self, sends: Sequence[Transfer], recvs: Sequence[Transfer]) -> _Call:
        send, recv = self._comm.send, self._comm.recv
        calls = [(send, buffer.address, buffer.nbytes, peer) for buffer, peer in sends]
        calls += [(recv, buffer.address, buffer.nbytes, peer) for buffer, peer in recvs]
        return _group, calls

    def _barrier(self) -> _Call:
        # NCCL has no barrier, and drops an empty collective.
        return (
            self._comm.allReduce,
            self._barrier_buffer,
            self._barrier_buffer,
            1,
            _BYTE,
            _REDUCTIONS["max"],
        )

    def _all_gather(self, x: Buffer, out: Buffer) -> _Call:
        return self._comm.allGather, x.address, out.address, x.nbytes, _BYTE

    def _broadcast(self, x: Buffer, root: int) -> _Call:
        return self._comm.broadcast, x.address, x.address, x.nbytes, _BYTE, root

    def _rows(self, buffer: Buffer | None) -> list[Transfer]:
        """Each rank's part of `buffer`. Sending this rank's own through NCCL too saves a launch."""
        if buffer is None:
            return []
        row = buffer.nbytes // self.size
        return [(buffer[peer * row : (peer + 1) * row], peer) for peer in range(self.size)]


def _reducing(method: Any, x: Buffer, out: Buffer | None, reduction: str) -> _Call:
    # NCCL counts the result's elements, and ignores the result's address off the root.
    result = x if out is None else out
    return method, x.address, result.address, result.count, _TYPES[x.dtype], _REDUCTIONS[reduction]


def _group(calls: Sequence[_Call], stream: int) -> None:
    """Sends and receives outside one group run one after another, and deadlock."""
    nccl.groupStart()
    try:
        for method, address, nbytes, peer in calls:
            method(address, nbytes, _BYTE, peer, stream)
    finally:
        nccl.groupEnd()  # a group left open would swallow this thread's later calls


def _checked(function: Callable[..., Any], *args: object) -> Any:
    try:
        return function(*args)
    except nccl.NcclError as error:
        raise RuntimeError(f"{error}; set NCCL_DEBUG=WARN for the cause") from error
    except KeyError as error:  # CuPy has no name for the statuses after 6
        raise RuntimeError(
            f"NCCL failed with status {error}; set NCCL_DEBUG=WARN for the cause"
        ) from None


# Before CuPy 14 the id is a tuple of C chars, which are signed on x86 and unsigned on Arm.
_ID_IS_BYTES = int(cupy.__version__.partition(".")[0]) >= 14


def _new_id() -> bytes:
    return bytes(char & 0xFF for char in _checked(nccl.get_unique_id))


def _as_id(data: bytes) -> bytes | tuple[int, ...]:
    if _ID_IS_BYTES:
        return data
    return tuple(memoryview(data).cast("b" if os.uname().machine == "x86_64" else "B"))
