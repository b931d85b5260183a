"""Asynchronous calls."""

import gc
import time

from anycomm.harness.conformance._calls import Call, Message, block_of
from anycomm.harness.conformance._cases.collectives import KIB, MIB
from anycomm.harness.conformance._catalog import rule
from anycomm.harness.conformance._context import Context
from anycomm.harness.operations import OPERATIONS


@rule("async.wait", OPERATIONS)
def wait(ctx: Context, name: str) -> None:
    """With `async_op=True`, `wait()` gives what the blocking call would, and may be repeated."""
    for nbytes, out in ((60, "given"), (60, "none"), (MIB + 8, "given")):
        block = block_of(ctx, name, nbytes, "int32")
        call = Call(ctx, name, block, "int32", root=ctx.last, out=out).start()
        call.finish()
        first = call.result
        call.finish()
        ctx.expect(call.result is first, "a second wait() gave another object")
        ctx.expect(ctx.stream_ordered or call.work.done(), "done() is false after wait()")


@rule("async.done")
def done(ctx: Context) -> None:
    """Polling `done()` is enough to finish a call, and the result is then in place."""
    for name in ("all_gather", "all_reduce", "sendrecv"):
        call = Call(ctx, name, (70 * KIB,), "int32").start()
        ctx.step(f"done(), polled, of {call}")
        while not call.work.done():
            time.sleep(0.0005)
        call.verify([call.out] if name == "sendrecv" else call.out)


@rule("async.not_done", ranks=2, host_order=True)
def not_done(ctx: Context) -> None:
    """An async call returns without waiting for its peers, and is not `done` before they call."""
    for name in ("all_gather", "all_reduce", "sendrecv"):
        call = Call(ctx, name)
        if ctx.rank != 0:
            ctx.wait_for(name, [0])
        call.start()
        if ctx.rank == 0:
            ctx.expect(not call.work.done(), "done() is true before the other ranks have called")
            ctx.runner.publish(name)
        call.finish()


@rule("async.any_order")
def any_order(ctx: Context) -> None:
    """Many calls may be in flight, among blocking ones, and each rank may wait in its own order."""
    calls = []
    for index, name in enumerate([*OPERATIONS] * 2):
        block = block_of(ctx, name, (40, 90 * KIB)[index % 2], "int32")
        calls.append(Call(ctx, name, block, "int32", root=index % ctx.size).start())
        if index % 7 == 6:
            Call(ctx, "all_reduce").run()
    for call in calls[::-1] if ctx.rank % 2 == 0 else calls[1::2] + calls[::2]:
        call.finish()


@rule("async.progress", ("all_reduce", "all_gather", "message"), ranks=2, host_order=True)
def progress(ctx: Context, name: str) -> None:
    """Posted work finishes while the rank that posted it makes no call at all."""
    if name == "message":
        message = Message(ctx, 0, 1, (MIB + 1,))
        work = message.post()
    else:
        call = Call(ctx, name, block_of(ctx, name, MIB, "int32"), "int32").start()
    if ctx.rank == 0:
        ctx.step(f"a computation of its own, with {ctx.state.step} in flight")
        ctx.wait_for("finished", [1])
    if name == "message":
        message.finish(work)
    else:
        call.finish()
    ctx.runner.publish("finished")


@rule("async.dropped", ranks=2)
def dropped(ctx: Context) -> None:
    """A call finishes, with its arrays kept alive, if the caller drops them and the `Work`."""
    message = Message(ctx, 0, 1, (300 * KIB,))
    if ctx.rank == 0:
        message.post()
        del message.sent
        gc.collect(1)
        # These reuse the memory if it was freed.
        decoys = [ctx.blank((300 * KIB,), "uint8") for _ in range(3)]
        ctx.runner.publish("dropped")
        del decoys
    elif ctx.rank == 1:
        ctx.wait_for("dropped", [0], 0.05)
        message.run()
    ctx.step("barrier() after a dropped isend")
    ctx.comm.barrier()


@rule("async.close", ends_comm=True)
def close(ctx: Context) -> None:
    """`close` finishes the work in flight."""
    calls = [Call(ctx, name, (70 * KIB,), "int32").start() for name in ("all_reduce", "all_gather")]
    ctx.step("close() with two collectives in flight")
    ctx.comm.close()
    for call in calls:
        call.verify(call.out)
