"""Takes a collective from checked arguments to the backend's method, or the generic algorithm."""

from collections.abc import Callable
from typing import Any, NamedTuple

from anycomm._lib import algorithms, reductions
from anycomm._lib.algorithms import Context
from anycomm._lib.arguments import Operand, Shape
from anycomm._lib.engine import Engine
from anycomm._lib.group import traceback_of
from anycomm._lib.spaces import HOST
from anycomm._lib.staging import Staging
from anycomm._lib.tasks import Steps, Turn
from anycomm._native.recorder import Call
from anycomm.plugin import Backend, Buffer

_GENERIC: dict[str, Callable[..., Steps[None]]] = {
    "barrier": algorithms.barrier,
    "all_gather": algorithms.all_gather,
    "all_to_all": algorithms.all_to_all,
    "broadcast": algorithms.broadcast,
    "gather": algorithms.gather,
    "scatter": algorithms.scatter,
    "all_reduce": reductions.all_reduce,
    "reduce_scatter": reductions.reduce_scatter,
    "reduce": reductions.reduce,
}

# What a backend is asked to reduce in place of these.
_PARTS = {"bool": "uint8", "complex64": "float32", "complex128": "float64"}
_LOGIC = {"sum": "max", "max": "max", "prod": "min", "min": "min"}


class Route(NamedTuple):
    """How a collective runs. It depends only on values that are equal on all ranks."""

    op: str
    native: bool
    dtype: str = "uint8"
    reduction: str | None = None
    divide: bool = False


def route(backend: Backend, op: str, dtype: str, reduction: str | None, nbytes: int) -> Route:
    if reduction is None:
        dtype = "uint8"
    else:
        reduction = _LOGIC[reduction] if dtype == "bool" else reduction
        dtype = _PARTS.get(dtype, dtype)
    if backend.size > 1 and (nbytes or op == "barrier"):
        if backend.supports(op, dtype, reduction, nbytes):
            return Route(op, True, dtype, reduction)
        wide = reduction == "avg" and dtype in ("float32", "float64")
        if wide and backend.supports(op, dtype, "sum", nbytes):
            return Route(op, True, dtype, "sum", divide=True)
    return Route(op, False, dtype, reduction)


def perform(ctx: Context, way: Route, buffers: list[Buffer | None], root: int = -1) -> Steps[None]:
    arguments: list[Any] = list(buffers)
    if way.reduction is not None:
        arguments = [None if data is None else data.view(way.dtype) for data in buffers]
        arguments.append(way.reduction)
    if root >= 0:
        arguments.append(root)
    if not way.native:
        yield from _GENERIC[way.op](ctx, *arguments)
        return
    if ctx.space is not HOST:
        yield from ctx.ready()
    method = getattr(ctx.link.backend, way.op)
    if (handle := ctx.link.call(method, *arguments, ctx.space.stream, ctx.block)) is not None:
        yield handle
    if way.divide and arguments[1] is not None:
        yield from reductions.divide(ctx, arguments[1], arguments[1])


def move(
    ctx: Context, op: str, buffers: list[Buffer | None], nbytes: int, root: int = -1
) -> Steps[None]:
    """One step of a larger operation."""
    return perform(ctx, route(ctx.link.backend, op, "uint8", None, nbytes), buffers, root)


def arrival(engine: Engine, call: Call, blocking: bool, always: bool = False) -> Steps[bool]:
    """Wait for earlier collectives, then for the other ranks; true if all are blocking here."""
    previous = engine.last_collective

    def steps() -> Steps[bool]:
        nonlocal previous
        if previous is not None and not previous.finished:
            yield Turn(previous)
        previous = None  # or a long queue would keep every result alive
        return (yield from engine.meeting(call, blocking, always))

    return steps()


def execute(
    engine: Engine,
    staging: Staging,
    call: Call,
    body: Callable[[Context], Steps[Any]],
    async_op: bool,
    timeout: float | None,
    nbytes: int,
) -> Any:
    meeting = arrival(engine, call, engine.direct(async_op))

    def steps() -> Steps[Any]:
        block = yield from meeting
        engine.exposed = True
        result = yield from body(Context(engine.links[1], staging.space, block))
        yield from staging.deliver()
        return result

    return staging.execute([call], steps(), async_op, timeout, nbytes)


def refuse(engine: Engine, op: str, error: BaseException) -> None:
    """A refused collective takes its number, so that no later call can pair with the others'."""
    if engine.size == 1 or engine.fault is not None:
        return
    with engine.ledger.lock:
        call = engine.note(op)
        call.refuse(traceback_of(error))
    raised = engine.raised
    try:
        steps = arrival(engine, call, blocking=False, always=True)
        engine.last_collective = engine.submit([call], steps, None, 0, None)
    except Exception:
        engine.raised = raised  # the caller's own error comes first


class Refusing:
    """A context in which a collective's arguments are checked and staged."""

    __slots__ = ("_engine", "_op")

    def __init__(self, engine: Engine, op: str) -> None:
        engine.ready()
        self._engine, self._op = engine, op

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception):
            refuse(self._engine, self._op, error)


class Fixed:
    """A fixed-shape collective, staged. `x` is `out` where it works in place."""

    def __init__(
        self,
        engine: Engine,
        op: str,
        shape: Shape,
        x: Operand | None,
        out: Operand | None,
        nbytes: int,
        reduction: str | None = None,
        root: int = -1,
    ) -> None:
        views = [operand.view for operand in (x, out) if operand is not None]
        link, dtype = engine.links[1], views[0].dtype
        self._way = route(link.backend, op, dtype, reduction, nbytes)
        self._staging = staging = Staging(engine, link, views, self._way.native)
        source = None if x is None or x is out else staging.source(x.view)
        target = None if out is None else staging.target(out, keep=x is out)
        self._buffers = [target if x is out else source, target]
        if op == "broadcast":
            self._buffers = [source if target is None else target]
        self._engine, self._nbytes, self._root = engine, nbytes, root
        self._signature = op, dtype, shape, reduction, root

    def start(self, result: Any, async_op: bool, timeout: float | None) -> Any:
        engine = self._engine

        def body(ctx: Context) -> Steps[Any]:
            if self._nbytes:
                yield from perform(ctx, self._way, self._buffers, self._root)
            return result

        engine.path = "native" if self._way.native else "generic"
        call = engine.note(*self._signature)
        return execute(engine, self._staging, call, body, async_op, timeout, self._nbytes)


def barrier(engine: Engine, async_op: bool, timeout: float | None) -> Any:
    link = engine.links[1]
    way = route(link.backend, "barrier", "uint8", None, 0)
    met = engine.board is not None  # which is a barrier already

    def body(ctx: Context) -> Steps[None]:
        if not met:
            yield from perform(ctx, way, [])
            yield from ctx.space.settle()

    engine.path = "native" if way.native and not met else "generic"
    staging = Staging(engine, link, [], True)
    return execute(engine, staging, engine.note("barrier"), body, async_op, timeout, 0)
