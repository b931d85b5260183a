"""Overlap and memory, on backends that only enqueue their calls."""

import gc
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from anycomm import _arrays
from anycomm._core.view import view_of
from anycomm.harness.conformance._catalog import rule
from anycomm.harness.conformance._context import Context, SkipError
from anycomm.harness.conformance._streams import (
    LARGE,
    REHEARSED,
    SMALL,
    Computation,
    Repeatable,
    copy,
    on_stream,
    peers_held,
    settle,
)

# None of these can finish on rank 0 before the other ranks have called.
STARTS: dict[str, Callable[[Context], Repeatable]] = {
    "collective": lambda ctx: Repeatable(ctx, "all_gather"),
    "irecv": lambda ctx: Repeatable(ctx, "message"),
    "isend": lambda ctx: Repeatable(ctx, "message", LARGE, root=ctx.last),
}


def _overlaps(ctx: Context, kind: str) -> bool:
    call, later, ran = STARTS[kind](ctx), Computation(ctx), True
    for held in REHEARSED:
        call.renew()
        later.renew()
        with peers_held(ctx, held) as early:
            work = call.post(async_op=True)
            later.enqueue()
            if early:
                ran = settle(ctx, ctx.timeout / 8)
                ctx.step(f"done() of {call}")
                ctx.expect(kind == "isend" or not work.done(), "true before its peers have called")
        call.join(work)
        call.verify()
        later.verify()
    ctx.step(f"a copy on the caller's stream, after async {call}")
    return all(ctx.runner.gather(ran))


_STALLED = "it didn't run while rank 0's call waited for its peers"


@rule("overlap.compute", STARTS, ranks=2, streams=True)
def compute(ctx: Context, kind: str) -> None:
    """While an async call waits for its peers, it is not `done`, and later work on the caller's
    stream runs."""
    # A device has few hardware queues, so any one stream may happen to share the call's.
    for number in range(3):
        with on_stream(ctx, number):
            if _overlaps(ctx, kind):
                return
    ctx.expect(False, _STALLED)


@rule("overlap.default_stream", ranks=2, streams=True)
def default_stream(ctx: Context) -> None:
    """Later work runs on the default stream too, which waits for any stream that allows it to."""
    ctx.expect(_overlaps(ctx, "collective"), _STALLED)


@rule("overlap.order", ("collective", "isend"), ranks=2, streams=True)
def order(ctx: Context, kind: str) -> None:
    """An async call reads its input only after the earlier work on the caller's stream."""
    with on_stream(ctx):
        # A blocking call of the other kind holds rank 0's stream up.
        if kind == "collective":
            gate, call = Repeatable(ctx, "message"), Repeatable(ctx, "all_gather")
        else:
            gate, call = Repeatable(ctx, "all_gather"), Repeatable(ctx, "message", root=ctx.last)
        for held in REHEARSED:
            gate.renew()
            call.renew()
            fresh, stale = ctx.guarded(call.x.content), ctx.blank((SMALL,), "int32")
            copy(ctx, call.x, stale)
            with peers_held(ctx, held):
                gate.post()
                copy(ctx, call.x, fresh)
                work = call.post(async_op=True)
            call.join(work)
            call.verify("whose input was written by earlier work on the stream")
            gate.verify()


@rule("overlap.join", ("collective", "irecv"), ranks=2, streams=True)
def join(ctx: Context, kind: str) -> None:
    """`wait()` holds up the stream that is current then, and not the host. Each stream that waits
    sees the result."""
    with on_stream(ctx):
        call = STARTS[kind](ctx)
        for held in REHEARSED:
            call.renew()
            copies = [ctx.blank((call.out or call.x).content.shape, "int32") for _ in range(2)]
            with peers_held(ctx, held):
                work = call.post(async_op=True)
                for number in (1, 0):
                    with on_stream(ctx, number):
                        call.join(work)
                        copy(ctx, copies[number], call.out or call.x)
            for number, which in ((1, "another"), (0, "the caller's")):
                ctx.step(f"reading a copy made on {which} stream after wait() for {call}")
                with on_stream(ctx, number):
                    wanted = call.x.content if call.out is None else call.expected
                    ctx.expect_memory(copies[number], "it", wanted)
            call.verify()


STEPS = 40  # with their copies and events, well within what a device queues without blocking
FEW = 8


class _Census:
    """Counts the arrays that it is shown and that stay in memory."""

    def __init__(self) -> None:
        self._references: list[weakref.ref[Any]] = []
        self.addresses: set[int] = set()

    def add(self, *arrays: Any) -> None:
        try:
            self._references += map(weakref.ref, arrays)
        except TypeError:
            raise SkipError("these arrays take no weak reference") from None
        self.addresses |= {view_of(array).buffer.address for array in arrays}

    def alive(self) -> int:
        return sum(reference() is not None for reference in self._references)


@rule("memory.dropped", ("blocking", "async"), ranks=2, supervised=True)
def dropped(ctx: Context, form: str) -> None:
    """However far the host runs ahead of the device, the inputs and results that it drops are
    freed, and their memory is reused without harm to the calls."""
    adapter, row = _arrays.adapter_named(ctx.framework), 4 * SMALL

    def new(*rows: int) -> Any:
        return adapter.empty((*rows, SMALL), "int32", ctx.comm.device)

    def gather(x: Any) -> Any:
        if form == "blocking":
            return ctx.comm.all_gather(x)
        return ctx.comm.all_gather(x, async_op=True).wait()

    def loop(call: Callable[[Any], Any]) -> _Census:
        census, rows = _Census(), ctx.size * row
        sources, targets = view_of(given.array).buffer, view_of(kept.array).buffer
        for step in range(STEPS):
            x = new()
            adapter.copy(view_of(x).buffer, sources[step * row : (step + 1) * row])
            result = call(x)
            adapter.copy(targets[step * rows : (step + 1) * rows], view_of(result).buffer)
            census.add(x, result)
            del x, result
        return census

    with on_stream(ctx):
        given, kept = (ctx.blank((STEPS, *rows, SMALL), "int32") for rows in ((), (ctx.size,)))
        [(new(), new(ctx.size)) for _ in range(STEPS)]  # fills the framework's pool
        gc.collect()
        # Memory may be held without its array. That shows only under a pool that reuses addresses.
        reuses = len(loop(lambda x: new(ctx.size)).addresses) <= FEW
        for held in REHEARSED:
            draw = ctx.new_data()
            inputs = [draw(rank, (STEPS, SMALL), "int32") for rank in ctx.ranks]
            given.refill(inputs[ctx.rank])
            with peers_held(ctx, held) as early:
                ctx.step(f"{STEPS} {form} calls of all_gather(int32[{SMALL}]), ahead of the device")
                census = loop(gather)
                if early:
                    alive, places = census.alive(), len(census.addresses)
                    ctx.expect(alive <= FEW, f"{alive} of {2 * STEPS} dropped arrays are alive")
                    ctx.expect(not reuses or places < STEPS, f"arrays took {places} addresses")
            ctx.expect_memory(kept, "the copy of the results", np.stack(inputs, axis=1))
