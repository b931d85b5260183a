"""Nested mappings, lists and tuples of arrays and scalars."""

import random
from collections import OrderedDict
from types import MappingProxyType
from typing import Any

import numpy as np

from anycomm import _arrays
from anycomm._dtypes import ITEMSIZE, REDUCTIONS, reductions_of
from anycomm.harness.conformance._calls import Call, Message
from anycomm.harness.conformance._cases.collectives import KIB, MIB
from anycomm.harness.conformance._catalog import rule
from anycomm.harness.conformance._context import Context
from anycomm.harness.conformance._nests import NESTED, NestedCall, Pair, random_nest
from anycomm.harness.operations import OPERATIONS

RANDOM_CALLS = 12


def _model(call: NestedCall, backwards: bool) -> dict[str, Any]:
    layers = [
        OrderedDict(weight=call.array((MIB // 4 + 1,)), bias=call.array((3,))),
        Pair(call.array((), "int32"), None),
        (call.array((0, 2)), [], MappingProxyType({7: call.array((2, 2), "uint8")})),
    ]
    items = [("layers", layers), ("loss", call.scalar()), ("scale", call.scalar(np.float32))]
    return dict(reversed(items) if backwards else items)


@rule("container.calls", NESTED)
def calls(ctx: Context, name: str) -> None:
    """The call takes a container of small, large and empty arrays, scalars and None, blocking or
    async, with `out` or without. Mappings match by key, and each rank keeps its types and order."""
    for out in ("given", "none"):
        blocking, other = (NestedCall(ctx, name, root=root, out=out) for root in (0, ctx.last))
        blocking.run(_model(blocking, ctx.rank % 2 == 1))
        other.start(_model(other, ctx.rank % 2 == 0)).finish()
    NestedCall(ctx, name).run({})
    NestedCall(ctx, name).run([None, ()])


@rule("container.in_place")
def in_place(ctx: Context) -> None:
    """A container whose leaves are all written in place is itself the result. One with a scalar is
    left as it was, and the result is a new one."""
    arrays, mixed = {"a": [ctx.array()]}, {"count": 1, "done": False, "a": ctx.array()}
    ctx.step("broadcast() and all_reduce() of a container")
    ctx.expect(ctx.comm.broadcast(arrays) is arrays, "it didn't return the container")
    got = ctx.comm.all_reduce(mixed, "sum")
    ctx.expect(got["a"] is mixed["a"], "it didn't use the array in place")
    ctx.expect_equal((got["count"], got["done"], mixed["count"]), (ctx.size, False, 1))


@rule("container.scalar")
def scalar(ctx: Context) -> None:
    """A Python or NumPy scalar gives a new one of its type, and matches a 0-d array."""
    comm, total = ctx.comm, sum(ctx.ranks)
    for kind in (int, float, complex, np.int16, np.float32):
        ctx.step(f"all_reduce() and broadcast() of a {kind.__name__}")
        ctx.expect_equal(comm.all_reduce(kind(ctx.rank)), kind(total))
        ctx.expect_equal(comm.broadcast(kind(ctx.rank), ctx.last), kind(ctx.last))
    ctx.step("calls on a bool, and on a float against 0-d arrays")
    ctx.expect_equal(comm.all_reduce(ctx.rank == 0, "min"), ctx.size == 1)
    mine = float(ctx.rank) if ctx.rank % 2 else np.array(float(ctx.rank))
    ctx.expect_equal(comm.all_gather(mine).tolist(), [float(rank) for rank in ctx.ranks])
    ctx.expect_equal(comm.exchange([(mine, ctx.next)], [(0.0, ctx.previous)]), [ctx.previous * 1.0])


@rule("container.tied", NESTED)
def tied(ctx: Context, name: str) -> None:
    """An array that stands twice, small or large, is reduced once, and is right in both places."""
    for out in ("none", "given"):
        call = NestedCall(ctx, name, root=ctx.last, out=out)
        small, large = call.array(), call.array((MIB // 4,))
        call.run({"embedding": large, "norms": [small, call.array(), small], "head": large})


@rule("container.untied", ranks=2)
def untied(ctx: Context) -> None:
    """An input that stands twice fills two separate results: of a broadcast, or as `out`."""
    for length in (5, MIB // 4):
        values = ctx.new_data()(0, (length,), "int32")
        x, (first, second) = ctx.guarded(values), (ctx.blank((length,), "int32") for _ in range(2))
        ctx.step(f"broadcast() of int32[{length}], which only the root has tied")
        ctx.comm.broadcast([first.array, second.array] if ctx.rank else [x.array, x.array])
        for target in (first, second) if ctx.rank else ():
            ctx.expect_memory(target, "a leaf", values)
        ctx.step(f"all_reduce() of a tied int32[{length}] into two arrays")
        ctx.comm.all_reduce([x.array, x.array], out=[first.array, second.array])
        for target in (first, second):
            ctx.expect_memory(target, "a leaf of out", values * np.int32(ctx.size))


@rule("container.buckets", ("all_reduce", "all_gather", "sendrecv"))
def buckets(ctx: Context, name: str) -> None:
    """Small leaves of several dtypes are right when they fill more than one bucket."""
    call = NestedCall(ctx, name, out="none")
    lengths = [15 * KIB + 1] * 12 + [250 * KIB // ctx.size ** (name == "all_gather")] * 10
    call.run(
        [call.array((n,), "int32" if at % 9 == 8 else "float32") for at, n in enumerate(lengths)]
    )


@rule("container.order")
def order(ctx: Context) -> None:
    """A call on a container sees what the calls before it wrote, though none has been awaited."""
    values = [np.ones(length, np.int32) for length in (3, 4, 20 * KIB)]
    x = [_arrays.from_numpy(each, ctx.framework, ctx.comm.device) for each in values]
    ctx.step("three async all_reduce() calls on the same arrays")
    works = [ctx.comm.all_reduce(given, async_op=True) for given in (x[0], x, x)]
    for work in reversed(works):
        work.wait()
    for array, each, times in zip(x, values, (3, 2, 2), strict=True):
        ctx.expect_array(array, each * ctx.size**times)


@rule("container.messages", ranks=2)
def messages(ctx: Context) -> None:
    """`send`, `recv`, `isend` and `irecv` take containers, in order with other messages."""
    for sends, recvs in (("send", "irecv"), ("isend", "recv")):
        parts = [Message(ctx, 0, 1, (length,)) for length in (3, 200 * KIB, 0, 9)]
        got: Any = None
        ctx.step(f"{sends}() of a container to {recvs}()")
        if ctx.rank == 0:
            x = {"arrays": [part.sent.array for part in parts], "step": 7}
            got = getattr(ctx.comm, sends)(x, 1)
        elif ctx.rank == 1:
            out = {"step": 0, "arrays": [part.received.array for part in parts]}
            got = getattr(ctx.comm, recvs)(out, 0)
        Message(ctx, 0, 1).run()
        got = got.wait() if hasattr(got, "wait") else got
        ctx.expect_equal(got and got["step"], 7 if ctx.rank == 1 else None, "the scalar")
        for part in parts:
            part.verify()


@rule("strided.container", NESTED)
def strided(ctx: Context, name: str) -> None:
    """A container's leaves may have any layout, which may differ between ranks."""
    ctx.needs_views()
    layouts = ("stepped", "transposed", "contiguous")
    call = NestedCall(ctx, name, root=ctx.last)
    blocks = ((5, 3), (4, 2), (3, 3), (513, 513))
    call.run([call.array(b, layout=layouts[(ctx.rank + at) % 3]) for at, b in enumerate(blocks)])


def _random_call(ctx: Context, shared: random.Random, own: random.Random) -> tuple[NestedCall, Any]:
    name, reduction = shared.choice(NESTED), shared.choice(REDUCTIONS)
    contexts = ctx.with_each_framework()
    dtypes = [
        dtype
        for dtype in ctx.dtypes
        if all(dtype in each.dtypes for each in contexts)
        and (reduction in reductions_of(dtype) or not OPERATIONS[name].reduces)
    ]
    call = NestedCall(
        ctx, name, reduction, shared.randrange(ctx.size), own.choice(("given", "none"))
    )
    tieable: list[Call] = []

    def leaf() -> Any:
        choice, dtype = shared.random(), shared.choice(dtypes)
        if choice < 0.1:
            return call.scalar(shared.choice((float, np.float32)))
        if choice < 0.2 and tieable:
            return shared.choice(tieable)
        count = int(2 ** shared.uniform(0, 12 if choice < 0.9 else 21)) // ITEMSIZE[dtype]
        block = shared.choice(((count,), (count // 2, 2), ()))
        may_tie, mine = shared.random() < 0.3 and not ctx.immutable, own.choice(contexts)
        mine = ctx if may_tie else mine
        strided = ctx.on_host and mine.has_views(dtype) and count > 1 and own.random() < 0.2
        made = call.array(block, dtype, "stepped" if strided and block else "contiguous", mine)
        tieable.extend([made] * may_tie)
        return made

    return call, random_nest(shared, own, leaf)


def _random_calls(ctx: Context) -> None:
    shared, own = (random.Random(repr((ctx.key, salt))) for salt in ("shared", ctx.rank))
    pending = []
    for _ in range(RANDOM_CALLS):
        call, nest = _random_call(ctx, shared, own)
        if shared.random() < 0.4:
            pending.append(call.start(nest))
        else:
            call.run(nest)
    for call in pending:
        call.finish()


@rule("container.random", "123")
def random_nests(ctx: Context, variant: str) -> None:
    """Calls on seeded random nests agree with the reference. The ranks differ in their mappings'
    order, their containers' types, and their leaves' frameworks and layouts."""
    _random_calls(ctx)


@rule("unchecked.container", check=False)
def unchecked(ctx: Context) -> None:
    """Calls on random nests agree with the reference under `check=False`."""
    _random_calls(ctx)
