from collections.abc import Iterable, Sequence
from types import TracebackType
from typing import Any, Literal, Self, SupportsIndex, TypeVar, overload

import numpy as np
from numpy.typing import NDArray

from anycomm._core.request import Executor
from anycomm._core.work import Work
from anycomm._device import Device
from anycomm._dtypes import Reduction

_Array = TypeVar("_Array")  # or a container, or a scalar
_Scalar = complex | np.generic

class Communicator:
    """A group of ranks and the calls among them. A result has the type of `out`, or else of `x`."""

    _lifecycle: Any
    def __init__(self, executor: Executor, objects: object, lifecycle: object) -> None: ...
    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def local_rank(self) -> int: ...
    @property
    def backend(self) -> str: ...
    @property
    def device(self) -> Device: ...
    @property
    def previous_ranks(self) -> tuple[int | None, ...]: ...
    @overload
    def barrier(
        self, *, async_op: Literal[False] = False, timeout: float | None = None
    ) -> None: ...
    @overload
    def barrier(self, *, async_op: Literal[True], timeout: float | None = None) -> Work[None]: ...
    @overload
    def barrier(self, *, async_op: bool, timeout: float | None = None) -> Work[None] | None: ...
    @overload
    def broadcast(
        self,
        x: _Array,
        root: SupportsIndex = 0,
        *,
        async_op: Literal[False] = False,
        timeout: float | None = None,
    ) -> _Array: ...
    @overload
    def broadcast(
        self,
        x: _Array,
        root: SupportsIndex = 0,
        *,
        async_op: Literal[True],
        timeout: float | None = None,
    ) -> Work[_Array]: ...
    @overload
    def broadcast(
        self, x: _Array, root: SupportsIndex = 0, *, async_op: bool, timeout: float | None = None
    ) -> _Array | Work[_Array]: ...
    @overload
    def all_gather(
        self,
        x: _Scalar,
        *,
        out: None = None,
        async_op: Literal[False] = False,
        timeout: float | None = None,
    ) -> NDArray[Any]: ...
    @overload
    def all_gather(
        self,
        x: _Scalar,
        *,
        out: None = None,
        async_op: Literal[True],
        timeout: float | None = None,
    ) -> Work[NDArray[Any]]: ...
    @overload
    def all_gather(
        self,
        x: _Array,
        *,
        out: None = None,
        async_op: Literal[False] = False,
        timeout: float | None = None,
    ) -> _Array: ...
    @overload
    def all_gather(
        self, x: _Array, *, out: None = None, async_op: Literal[True], timeout: float | None = None
    ) -> Work[_Array]: ...
    @overload
    def all_gather(
        self, x: _Array, *, out: None = None, async_op: bool, timeout: float | None = None
    ) -> _Array | Work[_Array]: ...
    @overload
    def all_gather(
        self,
        x: object,
        *,
        out: _Array,
        async_op: Literal[False] = False,
        timeout: float | None = None,
    ) -> _Array: ...
    @overload
    def all_gather(
        self, x: object, *, out: _Array, async_op: Literal[True], timeout: float | None = None
    ) -> Work[_Array]: ...
    @overload
    def all_gather(
        self, x: object, *, out: _Array, async_op: bool, timeout: float | None = None
    ) -> _Array | Work[_Array]: ...
    @overload
    def gather(
        self,
        x: _Scalar,
        root: SupportsIndex = 0,
        *,
        out: None = None,
        async_op: Literal[False] = False,
        timeout: float | None = None,
    ) -> NDArray[Any] | None: ...
    @overload
    def gather(
        self,
        x: _Scalar,
        root: SupportsIndex = 0,
        *,
        out: None = None,
        async_op: Literal[True],
        timeout: float | None = None,
    ) -> Work[NDArray[Any] | None]: ...
    @overload
    def gather(
        self,
        x: _Array,
        root: SupportsIndex = 0,
        *,
        out: None = None,
        async_op: Literal[False] = False,
        timeout: float | None = None,
    ) -> _Array | None: ...
    @overload
    def gather(
        self,
        x: _Array,
        root: SupportsIndex = 0,
        *,
        out: None = None,
        async_op: Literal[True],
        timeout: float | None = None,
    ) -> Work[_Array | None]: ...
    @overload
    def gather(
        self,
        x: _Array,
        root: SupportsIndex = 0,
        *,
        out: None = None,
        async_op: bool,
        timeout: float | None = None,
    ) -> _Array | Work[_Array | None] | None: ...
    @overload
    def gather(
        self,
        x: object,
        root: SupportsIndex = 0,
        *,
        out: _Array,
        async_op: Literal[False] = False,
        timeout: float | None = None,
    ) -> _Array | None: ...
    @overload
    def gather(
        self,
        x: object,
        root: SupportsIndex = 0,
        *,
        out: _Array,
        async_op: Literal[True],
        timeout: float | None = None,
    ) -> Work[_Array | None]: ...
    @overload
    def gather(
        self,
        x: object,
        root: SupportsIndex = 0,
        *,
        out: _Array,
        async_op: bool,
        timeout: float | None = None,
    ) -> _Array | Work[_Array | None] | None: ...
    @overload
    def scatter(
        self,
        x: object,
        root: SupportsIndex = 0,
        *,
        out: _Array,
        async_op: Literal[False] = False,
        timeout: float | None = None,
    ) -> _Array: ...
    @overload
    def scatter(
        self,
        x: object,
        root: SupportsIndex = 0,
        *,
        out: _Array,
        async_op: Literal[True],
        timeout: float | None = None,
    ) -> Work[_Array]: ...
    @overload
    def scatter(
        self,
        x: object,
        root: SupportsIndex = 0,
        *,
        out: _Array,
        async_op: bool,
        timeout: float | None = None,
    ) -> _Array | Work[_Array]: ...
    @overload
    def all_to_all(
        self,
        x: _Array,
        *,
        out: None = None,
        async_op: Literal[False] = False,
        timeout: float | None = None,
    ) -> _Array: ...
    @overload
    def all_to_all(
        self, x: _Array, *, out: None = None, async_op: Literal[True], timeout: float | None = None
    ) -> Work[_Array]: ...
    @overload
    def all_to_all(
        self, x: _Array, *, out: None = None, async_op: bool, timeout: float | None = None
    ) -> _Array | Work[_Array]: ...
    @overload
    def all_to_all(
        self,
        x: object,
        *,
        out: _Array,
        async_op: Literal[False] = False,
        timeout: float | None = None,
    ) -> _Array: ...
    @overload
    def all_to_all(
        self, x: object, *, out: _Array, async_op: Literal[True], timeout: float | None = None
    ) -> Work[_Array]: ...
    @overload
    def all_to_all(
        self, x: object, *, out: _Array, async_op: bool, timeout: float | None = None
    ) -> _Array | Work[_Array]: ...
    @overload
    def all_reduce(
        self,
        x: _Array,
        op: Reduction = "sum",
        *,
        out: None = None,
        async_op: Literal[False] = False,
        timeout: float | None = None,
    ) -> _Array: ...
    @overload
    def all_reduce(
        self,
        x: _Array,
        op: Reduction = "sum",
        *,
        out: None = None,
        async_op: Literal[True],
        timeout: float | None = None,
    ) -> Work[_Array]: ...
    @overload
    def all_reduce(
        self,
        x: _Array,
        op: Reduction = "sum",
        *,
        out: None = None,
        async_op: bool,
        timeout: float | None = None,
    ) -> _Array | Work[_Array]: ...
    @overload
    def all_reduce(
        self,
        x: object,
        op: Reduction = "sum",
        *,
        out: _Array,
        async_op: Literal[False] = False,
        timeout: float | None = None,
    ) -> _Array: ...
    @overload
    def all_reduce(
        self,
        x: object,
        op: Reduction = "sum",
        *,
        out: _Array,
        async_op: Literal[True],
        timeout: float | None = None,
    ) -> Work[_Array]: ...
    @overload
    def all_reduce(
        self,
        x: object,
        op: Reduction = "sum",
        *,
        out: _Array,
        async_op: bool,
        timeout: float | None = None,
    ) -> _Array | Work[_Array]: ...
    @overload
    def reduce(
        self,
        x: _Array,
        op: Reduction = "sum",
        root: SupportsIndex = 0,
        *,
        out: None = None,
        async_op: Literal[False] = False,
        timeout: float | None = None,
    ) -> _Array | None: ...
    @overload
    def reduce(
        self,
        x: _Array,
        op: Reduction = "sum",
        root: SupportsIndex = 0,
        *,
        out: None = None,
        async_op: Literal[True],
        timeout: float | None = None,
    ) -> Work[_Array | None]: ...
    @overload
    def reduce(
        self,
        x: _Array,
        op: Reduction = "sum",
        root: SupportsIndex = 0,
        *,
        out: None = None,
        async_op: bool,
        timeout: float | None = None,
    ) -> _Array | Work[_Array | None] | None: ...
    @overload
    def reduce(
        self,
        x: object,
        op: Reduction = "sum",
        root: SupportsIndex = 0,
        *,
        out: _Array,
        async_op: Literal[False] = False,
        timeout: float | None = None,
    ) -> _Array | None: ...
    @overload
    def reduce(
        self,
        x: object,
        op: Reduction = "sum",
        root: SupportsIndex = 0,
        *,
        out: _Array,
        async_op: Literal[True],
        timeout: float | None = None,
    ) -> Work[_Array | None]: ...
    @overload
    def reduce(
        self,
        x: object,
        op: Reduction = "sum",
        root: SupportsIndex = 0,
        *,
        out: _Array,
        async_op: bool,
        timeout: float | None = None,
    ) -> _Array | Work[_Array | None] | None: ...
    @overload
    def reduce_scatter(
        self,
        x: _Array,
        op: Reduction = "sum",
        *,
        out: None = None,
        async_op: Literal[False] = False,
        timeout: float | None = None,
    ) -> _Array: ...
    @overload
    def reduce_scatter(
        self,
        x: _Array,
        op: Reduction = "sum",
        *,
        out: None = None,
        async_op: Literal[True],
        timeout: float | None = None,
    ) -> Work[_Array]: ...
    @overload
    def reduce_scatter(
        self,
        x: _Array,
        op: Reduction = "sum",
        *,
        out: None = None,
        async_op: bool,
        timeout: float | None = None,
    ) -> _Array | Work[_Array]: ...
    @overload
    def reduce_scatter(
        self,
        x: object,
        op: Reduction = "sum",
        *,
        out: _Array,
        async_op: Literal[False] = False,
        timeout: float | None = None,
    ) -> _Array: ...
    @overload
    def reduce_scatter(
        self,
        x: object,
        op: Reduction = "sum",
        *,
        out: _Array,
        async_op: Literal[True],
        timeout: float | None = None,
    ) -> Work[_Array]: ...
    @overload
    def reduce_scatter(
        self,
        x: object,
        op: Reduction = "sum",
        *,
        out: _Array,
        async_op: bool,
        timeout: float | None = None,
    ) -> _Array | Work[_Array]: ...
    def all_gather_v(self, x: _Array, *, timeout: float | None = None) -> list[_Array]: ...
    def all_to_all_v(
        self, parts: Sequence[_Array], *, timeout: float | None = None
    ) -> list[_Array]: ...
    # An object may differ from rank to rank, and is often None on those that only receive.
    def all_gather_object(
        self,
        obj: object,
        *,
        out: list[Any] | None = None,
        arrays: str | None = None,
        timeout: float | None = None,
    ) -> list[Any]: ...
    def broadcast_object(
        self,
        obj: object,
        root: SupportsIndex = 0,
        *,
        arrays: str | None = None,
        timeout: float | None = None,
    ) -> Any: ...
    def gather_object(
        self,
        obj: object,
        root: SupportsIndex = 0,
        *,
        arrays: str | None = None,
        timeout: float | None = None,
    ) -> list[Any] | None: ...
    def scatter_object(
        self,
        objs: Sequence[object] | None,
        root: SupportsIndex = 0,
        *,
        arrays: str | None = None,
        timeout: float | None = None,
    ) -> Any: ...
    def send(self, x: object, dst: SupportsIndex, *, timeout: float | None = None) -> None: ...
    def recv(self, out: _Array, src: SupportsIndex, *, timeout: float | None = None) -> _Array: ...
    def isend(
        self, x: object, dst: SupportsIndex, *, timeout: float | None = None
    ) -> Work[None]: ...
    def irecv(
        self, out: _Array, src: SupportsIndex, *, timeout: float | None = None
    ) -> Work[_Array]: ...
    @overload
    def probe(
        self,
        sources: Iterable[SupportsIndex] | None = None,
        *,
        block: Literal[True] = True,
        timeout: float | None = None,
    ) -> int: ...
    @overload
    def probe(
        self,
        sources: Iterable[SupportsIndex] | None = None,
        *,
        block: bool,
        timeout: float | None = None,
    ) -> int | None: ...
    @overload
    def exchange(
        self,
        sends: Iterable[tuple[object, SupportsIndex]] = (),
        recvs: Iterable[tuple[_Array, SupportsIndex]] = (),
        *,
        async_op: Literal[False] = False,
        timeout: float | None = None,
    ) -> list[_Array]: ...
    @overload
    def exchange(
        self,
        sends: Iterable[tuple[object, SupportsIndex]] = (),
        recvs: Iterable[tuple[_Array, SupportsIndex]] = (),
        *,
        async_op: Literal[True],
        timeout: float | None = None,
    ) -> Work[list[_Array]]: ...
    @overload
    def exchange(
        self,
        sends: Iterable[tuple[object, SupportsIndex]] = (),
        recvs: Iterable[tuple[_Array, SupportsIndex]] = (),
        *,
        async_op: bool,
        timeout: float | None = None,
    ) -> list[_Array] | Work[list[_Array]]: ...
    def send_object(
        self, obj: object, dst: SupportsIndex, *, timeout: float | None = None
    ) -> None: ...
    def recv_object(
        self, src: SupportsIndex, *, arrays: str | None = None, timeout: float | None = None
    ) -> Any: ...
    @overload
    def split(
        self,
        color: SupportsIndex,
        key: SupportsIndex | None = None,
        *,
        timeout: float | None = None,
    ) -> Communicator: ...
    @overload
    def split(
        self,
        color: SupportsIndex | None,
        key: SupportsIndex | None = None,
        *,
        timeout: float | None = None,
    ) -> Communicator | None: ...
    def _split(
        self, color: int | None, key: int | None, timeout: float | None, channels: int
    ) -> Communicator | None: ...
    def rebuild(
        self, *, min_size: SupportsIndex = 1, timeout: float | None = None
    ) -> Communicator: ...
    def close(self, *, timeout: float | None = None) -> None: ...
    def abort(self, reason: object = "no reason given") -> None: ...
    def __enter__(self) -> Self: ...
    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None: ...
