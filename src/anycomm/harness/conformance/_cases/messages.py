"""Messages between two ranks."""

from anycomm._dtypes import DTYPES
from anycomm.harness.conformance._calls import Call, Message, exchange
from anycomm.harness.conformance._cases.collectives import KIB, MIB, roots
from anycomm.harness.conformance._catalog import rule
from anycomm.harness.conformance._trial import Trial


@rule("message.pairs", ranks=2)
def pairs(t: Trial) -> None:
    """Any rank can send to any other, while the rest take no part, and collectives still work."""
    for src in roots(t):
        for dst in roots(t):
            if src != dst:
                Message(t, src, dst, (3, 5), "float32").run()
        Call(t, "all_gather").run()


@rule("message.dtypes", ranks=2)
def dtypes(t: Trial) -> None:
    """`send` and `recv` move every dtype, 0-d arrays and empty arrays."""
    for dtype in DTYPES:
        if dtype in t.dtypes:
            Message(t, t.last, 0, (67,), dtype).run()
    for shape in ((), (0,), (3, 0), (1,)):
        Message(t, 0, 1, shape, "int64").run()


@rule("message.order", ranks=2)
def order(t: Trial) -> None:
    """Messages between two ranks arrive in the order sent, whatever their lengths, however many
    are in flight, and whichever end posts first."""
    lengths = [8, 8, 8, 300 * KIB, 8, 300 * KIB, 300 * KIB, 5 * KIB, 8, 8]
    for first in (0, 1):
        messages = [Message(t, 0, 1, (length,)) for length in lengths]
        if t.rank == 1 - first:
            t.hear(f"posted {first}", [first], 0.05)
        works = [message.post() for message in messages]
        t.link.tell(f"posted {first}")
        for message, work in zip(messages, works, strict=True):
            message.finish(work)
    exchange(t, [Message(t, 1, 0, (length,)) for length in lengths])


@rule("message.reuse", ("send", "isend"), ranks=2)
def reuse(t: Trial, call: str) -> None:
    """Once `send` or the `wait` of an `isend` has returned, the array may be overwritten."""
    for length in (64, 200 * KIB):
        message, topic = Message(t, 0, 1, (length,)), f"overwritten {length}"
        t.link.gather()
        if t.rank == 0:
            if call == "send":
                message.run()
            else:
                message.finish(message.post())
            message.sent.scribble()
            t.link.tell(topic)
        elif t.rank == 1:
            t.hear(topic, [0], 0.04)  # gives a send that doesn't wait the time to return
            message.run()


@rule("message.wait_twice", ranks=2)
def wait_twice(t: Trial) -> None:
    """The `Work` of an `isend` or `irecv` may be waited for again."""
    message = Message(t, 0, 1)
    work = message.post()
    message.finish(work)
    message.finish(work)


@rule("message.sources", ranks=3)
def sources(t: Trial) -> None:
    """A receive takes its message from the rank it names, whatever else has arrived."""
    messages = [Message(t, src, 0, (100,)) for src in t.ranks[1:]]
    if t.rank == 0:
        t.hear("sent", t.ranks[1:], 0.03)
    for message in reversed(messages):
        message.run()
    t.link.tell("sent")


@rule("message.exchange", ("pair", "ring", "all", "self", "nothing"))
def exchanges(t: Trial, pattern: str) -> None:
    """`exchange` can't deadlock, with messages too large for any eager buffer: two-way, around a
    ring, between all ranks, with itself, or with nothing to do."""
    edges = {
        "pair": [(0, t.last), (t.last, 0), (0, t.last)],
        "ring": [(rank, (rank + step) % t.size) for step in (1, -1) for rank in t.ranks],
        "all": [(src, dst) for src in roots(t) for dst in roots(t)],
        "self": [(rank, rank) for rank in t.ranks * 2],
        "nothing": [],
    }[pattern]
    for length in (4, MIB // (4 if pattern == "all" else 1) + 1):
        exchange(t, [Message(t, src, dst, (length,)) for src, dst in edges])


@rule("message.both_send_first", ranks=2, host_order=True)
def both_send_first(t: Trial) -> None:
    """Two ranks may each `isend` to the other before either receives."""
    for length in (4, 9 * KIB, MIB + 1):
        there, back = Message(t, 0, 1, (length,)), Message(t, 1, 0, (length,))
        mine, theirs = (there, back) if t.rank == 0 else (back, there)
        work = mine.post()
        theirs.run()
        mine.finish(work)


@rule("message.across_collective", ranks=2, host_order=True)
def across_collective(t: Trial) -> None:
    """A posted receive progresses inside a collective, and never matches the layer's own traffic:
    `irecv` then a collective, against `send` then that collective."""
    for length in (60, MIB + 1):
        for name in ("barrier", "all_gather", "all_gather_object"):
            message = Message(t, 1, 0, (length,))
            work = message.post() if t.rank == 0 else None
            if t.rank == 1:
                message.run()
            t.doing(f"{name}() with a receive posted")
            if name == "barrier":
                t.comm.barrier()
            elif name == "all_gather":
                Call(t, name, (60,), "uint8").run()
            else:
                t.equal(t.comm.all_gather_object(t.rank), t.ranks)
            message.finish(work)


@rule("message.pending_receive", ranks=2, host_order=True)
def pending_receive(t: Trial) -> None:
    """A receive that has no message yet is not `done`, and holds up no other call."""
    early = Message(t, 1, 0, (60,))
    work = early.post() if t.rank == 0 else None
    Message(t, 0, 1, (60,)).run()
    Call(t, "all_to_all", (60,), "uint8").run()
    if work is not None:
        t.doing("done() of a receive that nothing was sent to")
        t.equal(work.done(), False)
    t.link.gather()
    if t.rank == 1:
        early.run()
    early.finish(work)
