"""Bad arguments. Every rank makes the same mistake, so the communicator must stay usable."""

from collections.abc import Callable
from typing import Any

import numpy as np

from anycomm.harness.conformance._calls import Call, Message
from anycomm.harness.conformance._catalog import rule
from anycomm.harness.conformance._context import Context, Errors


def _expect_refused(
    ctx: Context, calls: dict[str, Callable[[], object]], errors: Errors = (TypeError, ValueError)
) -> None:
    for text, call in calls.items():
        ctx.expect_raises(errors, text, call)
    ctx.state.step = "the calls that follow a refused one"
    Call(ctx, "all_gather").run()
    if ctx.size > 1:
        Message(ctx, 0, 1).run()


@rule("argument.rank")
def rank(ctx: Context) -> None:
    """A root or peer that is out of range or no integer is refused, and nothing is sent."""
    comm, x = ctx.comm, ctx.array()
    _expect_refused(
        ctx,
        {
            "broadcast(x, root=size)": lambda: comm.broadcast(x, ctx.size),
            "reduce(x, root=-1)": lambda: comm.reduce(x, root=-1),
            "gather(x, root=0.0)": lambda: comm.gather(x, 0.0),
            "broadcast_object(1, root=size)": lambda: comm.broadcast_object(1, ctx.size),
            "send(x, size)": lambda: comm.send(x, ctx.size),
            "irecv(x, -1)": lambda: comm.irecv(x, -1),
            "recv(x, None)": lambda: comm.recv(x, None),
            "send_object(1, size)": lambda: comm.send_object(1, ctx.size),
            "exchange([(x, next), (x, size)])": lambda: comm.exchange(
                [(x, ctx.next), (x, ctx.size)]
            ),
        },
    )


@rule("argument.array")
def array(ctx: Context) -> None:
    """Something that is no array, scalar or container of them, or has an unsupported dtype, is
    refused. So is a container in a call that takes rows."""
    comm = ctx.comm
    _expect_refused(
        ctx,
        {
            "all_gather('12')": lambda: comm.all_gather("12"),
            "all_to_all([x] * size)": lambda: comm.all_to_all([ctx.array()] * ctx.size),
            "all_reduce(None)": lambda: comm.all_reduce(None),
            "all_gather(object[2])": lambda: comm.all_gather(np.array([None, 1])),
            "broadcast(str[2])": lambda: comm.broadcast(np.array(["a", "b"])),
            "all_gather_v(datetime64[2])": lambda: comm.all_gather_v(np.zeros(2, "datetime64[s]")),
            "isend({3.5}, next)": lambda: comm.isend({3.5}, ctx.next),
        },
    )


@rule("argument.reduction")
def reduction(ctx: Context) -> None:
    """An unknown reduction is refused, as are `avg` of integers and bool, and `prod`, `min` and
    `max` of complex numbers."""
    pairs = [("float32", "mean"), ("int32", "avg"), ("bool", "avg")]
    pairs += [("complex64", name) for name in ("prod", "min", "max")]

    def attempt(dtype: str, name: str) -> Callable[[], object]:
        return lambda: ctx.comm.all_reduce(ctx.array((4,), dtype), name)

    calls = {f"all_reduce({d}[4], {r!r})": attempt(d, r) for d, r in pairs if d in ctx.dtypes}
    _expect_refused(ctx, calls)


@rule("argument.shape")
def shape(ctx: Context) -> None:
    """An input that lacks one row or part for each rank is refused."""
    comm, x = ctx.comm, ctx.array((ctx.size + 1, 2))
    _expect_refused(
        ctx,
        {
            "all_to_all(float32[size+1,2])": lambda: comm.all_to_all(x),
            "reduce_scatter(float32[size+1,2])": lambda: comm.reduce_scatter(x),
            "all_to_all(float32[])": lambda: comm.all_to_all(ctx.array(())),
            "all_to_all_v(size+1 parts)": lambda: comm.all_to_all_v([x] * (ctx.size + 1)),
        },
    )


@rule("argument.out")
def out(ctx: Context) -> None:
    """An `out` of the wrong shape or dtype is refused, and is not written."""
    comm, x = ctx.comm, ctx.array((2, 3))
    longer, turned = ctx.blank((ctx.size + 1, 2, 3), "float32"), ctx.blank((3, 2), "float32")
    other = ctx.blank((ctx.size, 2, 3), "int32")
    _expect_refused(
        ctx,
        {
            f"all_gather(float32[2,3], out={longer})": lambda: comm.all_gather(x, out=longer.array),
            f"all_gather(float32[2,3], out={other})": lambda: comm.all_gather(x, out=other.array),
            f"all_reduce(float32[2,3], out={turned})": lambda: comm.all_reduce(x, out=turned.array),
            "all_gather_object(1, out=())": lambda: comm.all_gather_object(1, out=()),
        },
    )
    for guarded in (longer, turned, other):
        ctx.expect_memory(guarded, "an `out` that was refused")


@rule("argument.overlap")
def overlap(ctx: Context) -> None:
    """Any overlap of `x` and `out` beyond the allowed ones raises `ValueError`."""
    ctx.needs_views()
    comm, flat, rows = ctx.comm, ctx.array((4 * ctx.size + 4,)), ctx.array((ctx.size, 4))
    calls: dict[str, Callable[[], object]] = {
        "all_reduce(a[:4], out=a[1:5])": lambda: comm.all_reduce(flat[:4], out=flat[1:5]),
        "all_gather(a[1:5], out=a)": lambda: comm.all_gather(flat[1:5], out=flat[: 4 * ctx.size]),
        "all_to_all(x, out=x)": lambda: comm.all_to_all(rows, out=rows),
    }
    if ctx.size > 1:
        calls["all_gather(out[next], out=out)"] = lambda: comm.all_gather(rows[ctx.next], out=rows)
        calls["reduce_scatter(x, out=x[next])"] = lambda: comm.reduce_scatter(
            rows, out=rows[ctx.next]
        )
    _expect_refused(ctx, calls, ValueError)


@rule("argument.read_only")
def read_only(ctx: Context) -> None:
    """A read-only destination raises `ValueError`."""
    comm, x, rows = ctx.comm, np.zeros(4), np.zeros((ctx.size, 4))
    x.flags.writeable = rows.flags.writeable = False
    calls: dict[str, Callable[[], object]] = {
        "all_reduce(read-only)": lambda: comm.all_reduce(x),
        "all_gather(x, out=read-only)": lambda: comm.all_gather(x, out=rows),
        "exchange(recvs=[read-only])": lambda: comm.exchange([(x, ctx.next)], [(x, ctx.previous)]),
    }
    if ctx.size > 1:
        calls["recv(read-only)"] = lambda: comm.recv(x, ctx.previous)
    _expect_refused(ctx, calls, ValueError)


class _Immutable:
    """Like a JAX array: its DLPack capsule allows writing, and another interface forbids it."""

    def __init__(self, values: Any) -> None:
        self.__dlpack__, self.__dlpack_device__ = values.__dlpack__, values.__dlpack_device__
        self.__array_interface__ = values.__array_interface__ | {"data": (values.ctypes.data, True)}


@rule("argument.immutable")
def immutable(ctx: Context) -> None:
    """A destination that only one of its interfaces calls read-only raises `ValueError` too, and
    is not written."""
    comm, values = ctx.comm, np.ones(4)
    x, other = _Immutable(values), np.zeros(4)
    calls: dict[str, Callable[[], object]] = {
        "all_reduce(immutable)": lambda: comm.all_reduce(x),
        "all_reduce(x, out=immutable)": lambda: comm.all_reduce(other, out=x),
        "irecv(immutable)": lambda: comm.irecv(x, ctx.previous),
    }
    _expect_refused(ctx, calls, ValueError)
    ctx.step("all_reduce(immutable, out=float64[4])")
    ctx.expect_equal(comm.all_reduce(x, out=other).tolist(), [float(ctx.size)] * 4)
    ctx.expect_equal(values.tolist(), [1.0] * 4, "the immutable array")


@rule("argument.masked")
def masked(ctx: Context) -> None:
    """An array with masked elements raises `TypeError`, as an input and as a destination."""
    comm, x = ctx.comm, np.ma.array([1.0, 2.0], mask=[False, True])
    calls: dict[str, Callable[[], object]] = {
        "all_gather(masked)": lambda: comm.all_gather(x),
        "all_gather_v(masked)": lambda: comm.all_gather_v(x),
        "all_reduce(x, out=masked)": lambda: comm.all_reduce(np.ones(2), out=x),
        "isend(masked, next)": lambda: comm.isend(x, ctx.next),
    }
    _expect_refused(ctx, calls, TypeError)


@rule("argument.container")
def container(ctx: Context) -> None:
    """A cycle, a leaf or a key of an unknown type, nesting past 64 levels, a leaf that can't be
    reduced or written, and an `out` of another structure are refused, with the path."""
    comm, x, locked = ctx.comm, np.zeros(4), np.zeros(4)
    locked.flags.writeable = False
    cycle: list[Any] = [x]
    cycle.append({"again": cycle})
    deep: Any = x
    for _ in range(65):
        deep = [deep]
    calls: dict[str, Callable[[], object]] = {
        "x[1]['again']": lambda: comm.all_reduce(cycle),
        "x['a'][1]": lambda: comm.broadcast({"a": [x, "text"]}),
        "x['a']": lambda: comm.all_gather({"a": {object(): x}}),
        "x" + "[0]" * 64: lambda: comm.isend(deep, ctx.next),
        "x['steps']": lambda: comm.all_reduce({"loss": 0.5, "steps": 3}, "avg"),
        "out['b']": lambda: comm.irecv({"a": x, "b": locked}, ctx.previous),
        "x['a'] and x['b'] overlap": lambda: comm.all_reduce({"a": x[:3], "b": x[1:]}),
        "out['c']": lambda: comm.all_reduce({"c": x}, out={"d": np.zeros(4)}),
        "out[0] has shape": lambda: comm.all_reduce([x], out=[np.zeros(5)]),
    }
    for path, call in calls.items():
        error = ctx.expect_raises((TypeError, ValueError), f"a call that is wrong at {path}", call)
        ctx.expect(path in str(error), f"the error lacks the path: {error}")
    _expect_refused(ctx, {})


@rule("argument.options")
def options(ctx: Context) -> None:
    """A bad `timeout`, `arrays` or color is refused."""
    comm = ctx.comm
    _expect_refused(
        ctx,
        {
            "barrier(timeout=-1)": lambda: comm.barrier(timeout=-1),
            "all_gather(x, timeout='soon')": lambda: comm.all_gather(ctx.array(), timeout="soon"),
            "all_gather_object(1, arrays='?')": lambda: comm.all_gather_object(1, arrays="?"),
            "split(1.5)": lambda: comm.split(1.5),
        },
    )
