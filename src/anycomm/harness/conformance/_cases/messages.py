"""Messages between two ranks."""

from anycomm._dtypes import DTYPES
from anycomm.harness.conformance._calls import Call, Message, exchange
from anycomm.harness.conformance._cases.collectives import KIB, MIB, roots
from anycomm.harness.conformance._catalog import rule
from anycomm.harness.conformance._context import Context


@rule("message.pairs", ranks=2)
def pairs(ctx: Context) -> None:
    """Any rank can send to any other, while the rest take no part, and collectives still work."""
    for src in roots(ctx):
        for dst in roots(ctx):
            if src != dst:
                Message(ctx, src, dst, (3, 5), "float32").run()
        Call(ctx, "all_gather").run()


@rule("message.dtypes", ranks=2)
def dtypes(ctx: Context) -> None:
    """`send` and `recv` move every dtype, 0-d arrays and empty arrays."""
    for dtype in DTYPES:
        if dtype in ctx.dtypes:
            Message(ctx, ctx.last, 0, (67,), dtype).run()
    for shape in ((), (0,), (3, 0), (1,)):
        Message(ctx, 0, 1, shape, "int64").run()


@rule("message.order", ranks=2)
def order(ctx: Context) -> None:
    """Messages between two ranks arrive in the order sent, whatever their lengths, however many
    are in flight, and whichever end posts first."""
    lengths = [8, 8, 8, 300 * KIB, 8, 300 * KIB, 300 * KIB, 5 * KIB, 8, 8]
    for first in (0, 1):
        messages = [Message(ctx, 0, 1, (length,)) for length in lengths]
        if ctx.rank == 1 - first:
            ctx.wait_for(f"posted {first}", [first], 0.05)
        works = [message.post() for message in messages]
        ctx.runner.publish(f"posted {first}")
        for message, work in zip(messages, works, strict=True):
            message.finish(work)
    exchange(ctx, [Message(ctx, 1, 0, (length,)) for length in lengths])


@rule("message.reuse", ("send", "isend"), ranks=2)
def reuse(ctx: Context, call: str) -> None:
    """Once `send` or the `wait` of an `isend` has returned, the array may be overwritten."""
    for length in (64, 200 * KIB):
        message, topic = Message(ctx, 0, 1, (length,)), f"overwritten {length}"
        ctx.runner.gather()
        if ctx.rank == 0:
            if call == "send":
                message.run()
            else:
                message.finish(message.post())
            message.sent.overwrite()
            ctx.runner.publish(topic)
        elif ctx.rank == 1:
            ctx.wait_for(topic, [0], 0.04)  # gives a send that doesn't wait the time to return
            message.run()


@rule("message.wait_twice", ranks=2)
def wait_twice(ctx: Context) -> None:
    """The `Work` of an `isend` or `irecv` may be waited for again."""
    message = Message(ctx, 0, 1)
    work = message.post()
    message.finish(work)
    message.finish(work)


@rule("message.sources", ranks=3)
def sources(ctx: Context) -> None:
    """A receive takes its message from the rank it names, whatever else has arrived."""
    messages = [Message(ctx, src, 0, (100,)) for src in ctx.ranks[1:]]
    if ctx.rank == 0:
        ctx.wait_for("sent", ctx.ranks[1:], 0.03)
    for message in reversed(messages):
        message.run()
    ctx.runner.publish("sent")


@rule("message.exchange", ("pair", "ring", "all", "self", "nothing"))
def exchanges(ctx: Context, pattern: str) -> None:
    """`exchange` can't deadlock, with messages too large for any eager buffer: two-way, around a
    ring, between all ranks, with itself, or with nothing to do."""
    edges = {
        "pair": [(0, ctx.last), (ctx.last, 0), (0, ctx.last)],
        "ring": [(rank, (rank + step) % ctx.size) for step in (1, -1) for rank in ctx.ranks],
        "all": [(src, dst) for src in roots(ctx) for dst in roots(ctx)],
        "self": [(rank, rank) for rank in ctx.ranks * 2],
        "nothing": [],
    }[pattern]
    for length in (4, MIB // (4 if pattern == "all" else 1) + 1):
        exchange(ctx, [Message(ctx, src, dst, (length,)) for src, dst in edges])


@rule("message.both_send_first", ranks=2, host_order=True)
def both_send_first(ctx: Context) -> None:
    """Two ranks may each `isend` to the other before either receives."""
    for length in (4, 9 * KIB, MIB + 1):
        there, back = Message(ctx, 0, 1, (length,)), Message(ctx, 1, 0, (length,))
        mine, theirs = (there, back) if ctx.rank == 0 else (back, there)
        work = mine.post()
        theirs.run()
        mine.finish(work)


@rule("message.across_collective", ranks=2, host_order=True)
def across_collective(ctx: Context) -> None:
    """A posted receive progresses inside a collective, and never matches the layer's own traffic:
    `irecv` then a collective, against `send` then that collective."""
    for length in (60, MIB + 1):
        for name in ("barrier", "all_gather", "all_gather_object"):
            message = Message(ctx, 1, 0, (length,))
            work = message.post() if ctx.rank == 0 else None
            if ctx.rank == 1:
                message.run()
            ctx.step(f"{name}() with a receive posted")
            if name == "barrier":
                ctx.comm.barrier()
            elif name == "all_gather":
                Call(ctx, name, (60,), "uint8").run()
            else:
                ctx.expect_equal(ctx.comm.all_gather_object(ctx.rank), ctx.ranks)
            message.finish(work)


@rule("message.pending_receive", ranks=2, host_order=True)
def pending_receive(ctx: Context) -> None:
    """A receive that has no message yet is not `done`, and holds up no other call."""
    early = Message(ctx, 1, 0, (60,))
    work = early.post() if ctx.rank == 0 else None
    Message(ctx, 0, 1, (60,)).run()
    Call(ctx, "all_to_all", (60,), "uint8").run()
    if work is not None:
        ctx.step("done() of a receive that nothing was sent to")
        ctx.expect_equal(work.done(), False)
    ctx.runner.gather()
    if ctx.rank == 1:
        early.run()
    early.finish(work)
