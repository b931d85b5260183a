"""`probe`, `wait_any` and `await`."""

import asyncio
import contextlib
from typing import Any

import numpy as np

from anycomm import wait_any
from anycomm.harness.conformance._calls import Call, Message
from anycomm.harness.conformance._cases.collectives import KIB
from anycomm.harness.conformance._catalog import rule
from anycomm.harness.conformance._context import Context


def _probe_each_kind(ctx: Context) -> None:
    comm, last = ctx.comm, ctx.last
    sent: dict[str, Any] = {
        "an array": np.ones(200 * KIB),
        "an empty array": np.ones(0),
        "a container": [np.ones(3), np.ones(200 * KIB)],
        "an object": "x" * 100 * KIB,
    }
    for what, x in sent.items():
        ctx.step(f"probe() for {what} from the last rank")
        if ctx.rank == 0:
            ctx.expect_equal(comm.probe(block=False), None, "a probe with nothing waiting")
        ctx.runner.gather()
        if ctx.rank == last:
            (comm.send_object if isinstance(x, str) else comm.send)(x, 0)
        elif ctx.rank == 0:
            ctx.expect_equal(comm.probe(), last)
            ctx.expect_equal(comm.probe([last], block=False), last, "a second probe")
            ctx.expect_equal(comm.probe(range(last), block=False), None, "a probe of the others")
            comm.recv_object(last) if isinstance(x, str) else comm.recv(x, last)


@rule("first.probe", ranks=2, host_order=True)
def probe(ctx: Context) -> None:
    """`probe` gives a rank of `sources` whose array, container or object is waiting, and leaves it
    there. Without `block` it gives None if there is none."""
    _probe_each_kind(ctx)


@rule("unchecked.probe", ranks=2, check=False, host_order=True)
def unchecked_probe(ctx: Context) -> None:
    """`probe` does the same with `check=False`."""
    _probe_each_kind(ctx)


@rule("first.probe_posted", ranks=2, host_order=True)
def probe_posted(ctx: Context) -> None:
    """`probe` leaves out a message that a posted receive will take, and sees the one after it."""
    taken, following = Message(ctx, 1, 0, (200 * KIB,)), Message(ctx, 1, 0)
    work = taken.post()
    while ctx.rank == 0 and not work.done():
        ctx.expect_equal(ctx.comm.probe(block=False), None, "a probe with a receive posted")
    taken.finish(work)
    ctx.runner.gather()
    work = following.post() if ctx.rank == 1 else None
    if ctx.rank == 0:
        ctx.step("probe()")
        ctx.expect_equal(ctx.comm.probe(), 1)
        following.run()
    following.finish(work)


@rule("first.probe_fair", ranks=3, host_order=True)
def probe_fair(ctx: Context) -> None:
    """Ranks that all have messages waiting take turns, whatever other probes come between."""
    comm, rounds, workers = ctx.comm, 3, ctx.ranks[1:]
    ctx.step("probe() with every other rank sending")
    if ctx.rank:
        for work in [comm.isend(np.ones(2), 0) for _ in range(rounds)]:
            work.wait()
        return
    for _ in range(rounds):
        for worker in workers:  # until each is known to have one
            comm.probe([worker])
        served = [comm.probe() for _ in workers]
        ctx.expect_equal(sorted(served), workers, "the ranks of one round")
        for worker in workers:
            comm.recv(np.empty(2), worker)


@rule("first.wait_any", ranks=2, host_order=True)
def first_finished(ctx: Context) -> None:
    """`wait_any` gives a finished work, among those of several communicators too, and leaves the
    others in flight."""
    with ctx.split(0) as other:
        late, early = Message(ctx, 1, 0), Message(other, 1, 0, (200 * KIB,))
        call = Call(ctx, "all_reduce")
        works = [late.post(), call.start().work, early.post()] if ctx.rank == 0 else []
        if ctx.rank == 0:
            ctx.step("wait_any() of two receives and a collective")
            ctx.expect_equal(wait_any(works), 2)
            ctx.expect_equal([work.done() for work in works], [False, False, True], "done()")
            early.finish(works[2])
        else:
            early.run()
        ctx.runner.gather()
        if ctx.rank == 0:
            late.finish(works[0])
            call.finish()
        else:
            late.run()
            call.run()


@rule("first.wait_any_fair")
def wait_any_fair(ctx: Context) -> None:
    """`wait_any` gives the work that has been ready longest, so one that is always ready starves
    no other."""
    calls = [Call(ctx, "all_gather").start() for _ in range(3)]
    ctx.step("wait_any() of each of three collectives")
    for call in calls:
        wait_any([call.work])
    for turn in range(6):
        index = wait_any([call.work for call in calls])
        ctx.expect_equal(index, turn % 3, f"the index at turn {turn}")
        calls[index].finish()
        calls[index] = Call(ctx, "all_gather").start()
        wait_any([calls[index].work])
    for call in calls:
        call.finish()


@rule("first.await", ranks=2)
def awaited(ctx: Context) -> None:
    """`await` gives what `wait` would, and the event loop runs other tasks meanwhile."""
    calls = [Call(ctx, "all_reduce", (length,)) for length in (3, 300 * KIB)]
    Call(ctx, "all_reduce").run()  # NCCL connects here

    async def release_the_others() -> None:
        await asyncio.sleep(0.005)
        ctx.runner.publish("the loop runs")

    async def main() -> None:
        works = [call.start().work for call in calls]
        ctx.step("await of two collectives")
        *results, _ = await asyncio.gather(*works, release_the_others())
        for call, result in zip(calls, results, strict=True):
            call.verify(result)

    if ctx.rank and not ctx.stream_ordered:
        ctx.wait_for("the loop runs", [0])
    asyncio.run(main())


@rule("first.cancel", ranks=2, host_order=True)
def cancel(ctx: Context) -> None:
    """If an awaiting task is cancelled, its work goes on and may be awaited again."""
    message = Message(ctx, 1, 0, (200 * KIB,))
    work: Any = message.post() if ctx.rank == 0 else None

    async def for_at_most(seconds: float | None) -> Any:
        return await asyncio.wait_for(work, seconds)

    if work is not None:
        ctx.step("an await that is cancelled")
        with contextlib.suppress(TimeoutError):
            asyncio.run(for_at_most(0.01))
            ctx.expect(False, "it returned before anything was sent")
    Call(ctx, "all_reduce").run()
    if work is not None:
        ctx.step("await of the same work")
        ctx.expect(
            asyncio.run(for_at_most(None)) is message.received.array, "it gave another array"
        )
        message.verify()
    else:
        message.run()
