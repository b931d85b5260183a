"""The Communicator: each method checks its arguments and hands them on."""

import operator
from collections.abc import Iterable, Sequence
from types import TracebackType
from typing import Any, Self

from anycomm._arrays import new_array
from anycomm._device import Device
from anycomm._lib import arguments, collectives, lifetime, messages, objects, parcels, startup
from anycomm._lib.arguments import Operand, Shape, check_rank, check_timeout, destination
from anycomm._lib.collectives import Fixed, Refusing
from anycomm._lib.engine import Engine
from anycomm._lib.objects import Exchange
from anycomm._lib.parcels import Placement
from anycomm._lib.work import Work
from anycomm._native.buffer import Buffer
from anycomm._native.fast import Fast
from anycomm._native.recorder import Call
from anycomm._runtime.adoption import adoption_of


class Communicator:
    """A group of ranks and the calls among them. `init`, `adopt` and `split` make one.

    Arrays may be of any framework, and results are of `x`'s framework, dtype and device. With
    `async_op=True` a call gives a `Work`. `timeout` is in seconds; None is the communicator's.
    """

    __module__ = "anycomm"

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._office = messages.PostOffice(engine)
        self._as_sent = Placement(None, engine.device)

    @property
    def rank(self) -> int:
        return self._engine.rank

    @property
    def size(self) -> int:
        return self._engine.size

    @property
    def local_rank(self) -> int:
        """This process's number among the job's processes on its host."""
        return self._engine.job.local_rank

    @property
    def backend(self) -> str:
        return self._engine.name

    @property
    def device(self) -> Device:
        return self._engine.device

    def __repr__(self) -> str:
        return f"<Communicator rank {self.rank} of {self.size}, {self.backend} on {self.device}>"

    # Fixed-shape collectives

    def barrier(self, *, async_op: bool = False, timeout: float | None = None) -> Any:
        """Return once every rank has called it."""
        with self._checking("barrier", timeout):
            pass
        return collectives.barrier(self._engine, async_op, timeout)

    def all_gather(
        self, x: Any, *, out: Any = None, async_op: bool = False, timeout: float | None = None
    ) -> Any:
        """Every rank's `x`, stacked: shape `(size, *x.shape)`."""
        with self._checking("all_gather", timeout):
            source = self._input(x)
            target = self._stack(source, out)
            call = self._fixed("all_gather", source, target, self.size)
        return call.start(target.array, async_op, timeout)

    def gather(
        self,
        x: Any,
        root: int = 0,
        *,
        out: Any = None,
        async_op: bool = False,
        timeout: float | None = None,
    ) -> Any:
        """As `all_gather` on the root; elsewhere None, and `out` is not used."""
        with self._checking("gather", timeout):
            root = check_rank(root, "root", self.size)
            source = self._input(x)
            target = self._stack(source, out, in_place=False) if root == self.rank else None
            call = self._fixed("gather", source, target, self.size, root=root)
        return call.start(target and target.array, async_op, timeout)

    def scatter(
        self,
        x: Any,
        root: int = 0,
        *,
        out: Any,
        async_op: bool = False,
        timeout: float | None = None,
    ) -> Any:
        """Fill `out` with this rank's row of the root's `x`. The other ranks pass None."""
        engine = self._engine
        with self._checking("scatter", timeout):
            root = check_rank(root, "root", self.size)
            source = self._input(x) if root == self.rank else None
            target = destination(out, "out", engine.device)
            if source is not None:
                row = arguments.check_rows(source, self.size)
                arguments.check_result(target, source.view.dtype, row, stacked=False)
                arguments.check_apart([target], [source])
            nbytes = target.view.buffer.nbytes * self.size
            call = Fixed(engine, "scatter", target.view.shape, source, target, nbytes, root=root)
        return call.start(out, async_op, timeout)

    def broadcast(
        self, x: Any, root: int = 0, *, async_op: bool = False, timeout: float | None = None
    ) -> Any:
        """Fill `x` with the root's, and return it."""
        engine = self._engine
        with self._checking("broadcast", timeout):
            root = check_rank(root, "root", self.size)
            sends = root == self.rank
            data = self._input(x) if sends else destination(x, "x", engine.device)
            source, target = (data, None) if sends else (None, data)
            shape, nbytes = data.view.shape, data.view.buffer.nbytes
            call = Fixed(engine, "broadcast", shape, source, target, nbytes, root=root)
        return call.start(x, async_op, timeout)

    def all_to_all(
        self, x: Any, *, out: Any = None, async_op: bool = False, timeout: float | None = None
    ) -> Any:
        """Row i of `x` goes to rank i, and row i of the result came from it."""
        with self._checking("all_to_all", timeout):
            source = self._input(x)
            arguments.check_rows(source, self.size)
            target = self._output(source, out, source.view.shape, stacked=True)
            arguments.check_apart([target], [source])
            call = self._fixed("all_to_all", source, target)
        return call.start(target.array, async_op, timeout)

    def all_reduce(
        self,
        x: Any,
        op: str = "sum",
        *,
        out: Any = None,
        async_op: bool = False,
        timeout: float | None = None,
    ) -> Any:
        """Reduce over the ranks, into `x` or, leaving `x` alone, into `out`."""
        with self._checking("all_reduce", timeout):
            source, target = self._reduction(x, op, out)
            call = self._fixed("all_reduce", source, target, reduction=op)
        return call.start(x if out is None else out, async_op, timeout)

    def reduce(
        self,
        x: Any,
        op: str = "sum",
        root: int = 0,
        *,
        out: Any = None,
        async_op: bool = False,
        timeout: float | None = None,
    ) -> Any:
        """As `all_reduce` on the root; elsewhere None, and nothing is written."""
        with self._checking("reduce", timeout):
            root = check_rank(root, "root", self.size)
            target: Operand | None = None
            if root == self.rank:
                source, target = self._reduction(x, op, out)
            else:
                source = self._input(x)
                arguments.check_reduction(op, source.view.dtype)
            call = self._fixed("reduce", source, target, reduction=op, root=root)
        return call.start(target and (x if out is None else out), async_op, timeout)

    def reduce_scatter(
        self,
        x: Any,
        op: str = "sum",
        *,
        out: Any = None,
        async_op: bool = False,
        timeout: float | None = None,
    ) -> Any:
        """This rank's row of `x`, reduced over the ranks."""
        with self._checking("reduce_scatter", timeout):
            source = self._input(x)
            arguments.check_reduction(op, source.view.dtype)
            target = self._output(source, out, arguments.check_rows(source, self.size))
            self._check_row(target, source, self.rank, self.size)
            call = self._fixed("reduce_scatter", source, target, reduction=op)
        return call.start(target.array, async_op, timeout)

    # Uneven collectives and objects

    def all_gather_v(self, x: Any, *, timeout: float | None = None) -> list[Any]:
        """Every rank's `x`, as a list. Shapes may differ between ranks."""
        with self._checking("all_gather_v", timeout):
            call, dtype = self._uneven("all_gather", [self._input(x)])
        return call.run("all_gather_v", dtype, timeout)

    def all_to_all_v(self, parts: Sequence[Any], *, timeout: float | None = None) -> list[Any]:
        """`parts[i]` goes to rank i, and item i of the result came from it. Shapes may differ."""
        with self._checking("all_to_all_v", timeout):
            parts = arguments.check_items(parts, "parts", self.size)
            sources = [self._input(part, f"parts[{at}]") for at, part in enumerate(parts)]
            call, dtype = self._uneven("all_to_all", sources)
        return call.run("all_to_all_v", dtype, timeout)

    def all_gather_object(
        self,
        obj: object,
        *,
        out: list[Any] | None = None,
        arrays: str | None = None,
        timeout: float | None = None,
    ) -> list[Any]:
        """Every rank's object, as a list. `out`'s contents are replaced, and it is returned.

        In all the object calls, `arrays` names the framework in which to rebuild arrays.
        """
        with self._checking("all_gather_object", timeout):
            if out is not None and not isinstance(out, list):
                raise TypeError(f"out is a list, such as []; got {type(out).__name__}")
            if out and len(out) != self.size:
                raise ValueError(f"out must be empty or have {self.size} items; it has {len(out)}")
            call = self._objects("all_gather", [obj], arrays)
        items = call.run("all_gather_object", None, timeout)
        if out is None:
            return items
        out[:] = items
        return out

    def broadcast_object(
        self, obj: object, root: int = 0, *, arrays: str | None = None, timeout: float | None = None
    ) -> Any:
        """The root's object. Without `arrays`, the root gets back the very one it gave."""
        with self._checking("broadcast_object", timeout):
            root = check_rank(root, "root", self.size)
            call = self._objects("broadcast", [obj] if root == self.rank else [], arrays, root)
        items = call.run("broadcast_object", None, timeout)
        return items[0] if items else obj

    def gather_object(
        self, obj: object, root: int = 0, *, arrays: str | None = None, timeout: float | None = None
    ) -> list[Any] | None:
        """On the root, every rank's object; elsewhere None."""
        with self._checking("gather_object", timeout):
            call = self._objects("gather", [obj], arrays, check_rank(root, "root", self.size))
        return call.run("gather_object", None, timeout) or None

    def scatter_object(
        self,
        objs: Sequence[object] | None,
        root: int = 0,
        *,
        arrays: str | None = None,
        timeout: float | None = None,
    ) -> Any:
        """This rank's item of the root's list. The other ranks pass None."""
        with self._checking("scatter_object", timeout):
            root = check_rank(root, "root", self.size)
            items = arguments.check_items(objs, "objs", self.size) if root == self.rank else []
            call = self._objects("scatter", items, arrays, root)
        return call.run("scatter_object", None, timeout)[0]

    # Messages

    def send(self, x: Any, dst: int, *, timeout: float | None = None) -> None:
        """Send `x`. It may wait for the receiver; on return `x` is free to reuse."""
        self._office.start([(x, dst, "x", "dst")], [], None, False, timeout)

    def recv(self, out: Any, src: int, *, timeout: float | None = None) -> Any:
        """Fill `out` with the next message from `src`, and return it."""
        return self._office.start([], [(out, src, "out", "src")], out, False, timeout)

    def isend(self, x: Any, dst: int, *, timeout: float | None = None) -> Work[None]:
        work: Work[None] = self._office.start([(x, dst, "x", "dst")], [], None, True, timeout)
        return work

    def irecv(self, out: Any, src: int, *, timeout: float | None = None) -> Work[Any]:
        work: Work[Any] = self._office.start([], [(out, src, "out", "src")], out, True, timeout)
        return work

    def exchange(
        self,
        sends: Iterable[tuple[Any, int]] = (),
        recvs: Iterable[tuple[Any, int]] = (),
        *,
        async_op: bool = False,
        timeout: float | None = None,
    ) -> Any:
        """Post pairs of `(array, peer)` together, and return the received arrays."""
        outward, inward = messages.named(sends, "sends"), messages.named(recvs, "recvs")
        return self._office.start(outward, inward, [item[0] for item in inward], async_op, timeout)

    def send_object(self, obj: object, dst: int, *, timeout: float | None = None) -> None:
        dst = self._other_rank(dst, "dst", timeout)
        objects.message(self._office, parcels.pack(obj), dst, self._as_sent, timeout)

    def recv_object(
        self, src: int, *, arrays: str | None = None, timeout: float | None = None
    ) -> Any:
        src = self._other_rank(src, "src", timeout)
        return objects.message(self._office, None, src, self._placement(arrays), timeout)

    # Groups

    def split(
        self, color: int | None, key: int | None = None, *, timeout: float | None = None
    ) -> "Communicator | None":
        """A communicator of the ranks with this `color`, ordered by `key` and then by rank."""
        with self._checking("split", timeout):
            for name, value in (("color", color), ("key", key)):
                if value is not None and not hasattr(value, "__index__"):
                    raise TypeError(f"{name} is an integer or None; got {value!r}")
            color = None if color is None else int(operator.index(color))
            key = self.rank if key is None else int(operator.index(key))
        child = startup.split(self._engine, color, key, timeout)
        return None if child is None else wrap(child)

    def close(self, *, timeout: float | None = None) -> None:
        """Finish outstanding work, settle the checks and release the backend. Collective."""
        check_timeout(timeout)
        lifetime.close(self._engine, timeout)

    def abort(self, reason: object = "no reason given") -> None:
        """Break this communicator: the other ranks raise `RemoteError` with the reason."""
        self._engine.abort(f"rank {self._engine.job.rank} aborted: {reason}")
        self._engine.raised = True

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        lifetime.leave(self._engine, error)

    # Arguments

    def _checking(self, op: str, timeout: float | None) -> Refusing:
        refusing = Refusing(self._engine, op)
        if timeout is not None:
            with refusing:
                check_timeout(timeout)
        return refusing

    def _input(self, x: Any, name: str = "x") -> Operand:
        return Operand(x, name, self._engine.device)

    def _output(self, source: Operand, out: Any, shape: Shape, stacked: bool = False) -> Operand:
        view = source.view
        if out is None:
            out = new_array(view.kind.adapter, shape, view.dtype, view.device).array
        target = destination(out, "out", self._engine.device)
        arguments.check_result(target, view.dtype, shape, stacked)
        return target

    def _stack(self, source: Operand, out: Any, in_place: bool = True) -> Operand:
        target = self._output(source, out, (self.size, *source.view.shape), stacked=True)
        if in_place:
            self._check_row(source, target, self.rank, self.size)
        else:
            arguments.check_apart([target], [source])
        return target

    def _reduction(self, x: Any, op: str, out: Any) -> tuple[Operand, Operand]:
        if out is None or out is x:
            source = target = destination(x, "x", self._engine.device)
        else:
            source = self._input(x)
            target = self._output(source, out, source.view.shape)
            self._check_row(source, target, 0, 1)
        arguments.check_reduction(op, source.view.dtype)
        return source, target

    @staticmethod
    def _check_row(part: Operand, whole: Operand, index: int, count: int) -> None:
        if arguments.overlap(part.view, whole.view) and not arguments.is_row(
            part.view, whole.view, index, count
        ):
            raise arguments.overlap_error(part, whole)

    def _fixed(
        self,
        op: str,
        source: Operand,
        target: Operand | None,
        rows: int = 1,
        reduction: str | None = None,
        root: int = -1,
    ) -> Fixed:
        view = source.view
        nbytes = view.buffer.nbytes * rows
        return Fixed(self._engine, op, view.shape, source, target, nbytes, reduction, root)

    def _placement(self, arrays: str | None) -> Placement:
        if arrays is not None and not isinstance(arrays, str):
            raise TypeError(f"arrays names a framework, such as 'numpy'; got {arrays!r}")
        return self._as_sent if arrays is None else Placement(arrays, self._engine.device)

    def _objects(
        self, pattern: str, objs: Sequence[object], arrays: str | None, root: int = -1
    ) -> Exchange:
        placement = self._placement(arrays)
        return Exchange(self._engine, pattern, [parcels.pack(obj) for obj in objs], placement, root)

    def _uneven(self, pattern: str, sources: list[Operand]) -> tuple[Exchange, str]:
        first = sources[0].view
        for source in sources:
            if source.view.dtype != first.dtype:
                raise TypeError(f"{source.name} is {source.view.dtype}, but parts[0] {first.dtype}")
        packed = [parcels.pack_array(source.view) for source in sources]
        placement = Placement(first.kind.name, first.device, always=True)
        return Exchange(self._engine, pattern, packed, placement), first.dtype

    def _other_rank(self, rank: int, name: str, timeout: float | None) -> int:
        self._engine.ready()
        check_timeout(timeout)
        rank = check_rank(rank, name, self.size)
        if rank == self.rank:
            raise ValueError(f"{name}={rank} is this rank, so the call could never return")
        return rank


class _Quick(Fast, Communicator):
    """With the common calls compiled."""

    def _gather_rest(
        self, call: Call, data: bytes, slots: Buffer, timeout: float | None
    ) -> list[Any]:
        """This rank's object was small, but another's was not."""
        own = [parcels.Parcel(data, [], [])]
        return Exchange(self._engine, "all_gather", own, self._as_sent).resume(call, slots, timeout)


_Quick.__name__ = _Quick.__qualname__ = "Communicator"
_Quick.__module__, _Quick.__doc__ = "anycomm", Communicator.__doc__


def wrap(engine: Engine) -> Communicator:
    return _Quick(engine)


def init(
    backend: str | None = None,
    *,
    timeout: float = 600.0,
    device: str | None = None,
    check: bool | None = None,
) -> Communicator:
    """Join the ranks that the launcher started, or make a world of one. Collective.

    With no `backend` it takes ANYCOMM_BACKEND, else the first that every rank can use. `device` is
    "cpu", "cuda" or "kind:N". `check=True` compares every collective across hosts too before data
    moves, and `check=False` only compares in the background.
    """
    return wrap(startup.start(startup.Request(backend, timeout, device, check), None))


def adopt(
    obj: object,
    *,
    backend: str | None = None,
    timeout: float = 600.0,
    device: str | None = None,
    check: bool | None = None,
) -> Communicator:
    """A communicator with the ranks of another library's group. Collective among them.

    It has channels of its own, on the backend that matches the group unless one is named.
    """
    adoption = adoption_of(obj)
    device = device or (adoption.device if backend is None else None)
    request = startup.Request(backend or adoption.backend, timeout, device, check)
    return wrap(startup.start(request, adoption))
