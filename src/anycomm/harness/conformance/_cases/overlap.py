"""Work in flight."""

import gc
import time

from anycomm.harness.conformance._calls import Call, Message, block_of
from anycomm.harness.conformance._cases.collectives import KIB, MIB
from anycomm.harness.conformance._catalog import rule
from anycomm.harness.conformance._trial import Trial
from anycomm.harness.operations import OPERATIONS


@rule("async.wait", OPERATIONS)
def wait(t: Trial, name: str) -> None:
    """With `async_op=True`, `wait()` gives what the blocking call would, and may be repeated."""
    for nbytes, out in ((60, "given"), (60, "none"), (MIB + 8, "given")):
        block = block_of(t, name, nbytes, "int32")
        call = Call(t, name, block, "int32", root=t.last, out=out).start()
        call.finish()
        first = call.result
        call.finish()
        t.require(call.result is first, "a second wait() gave another object")
        t.require(t.stream_ordered or call.work.done(), "done() is false after wait()")


@rule("async.done")
def done(t: Trial) -> None:
    """Polling `done()` is enough to finish a call, and the result is then in place."""
    for name in ("all_gather", "all_reduce", "sendrecv"):
        call = Call(t, name, (70 * KIB,), "int32").start()
        t.doing(f"done(), polled, of {call}")
        while not call.work.done():
            time.sleep(0.0005)
        call.verify([call.out] if name == "sendrecv" else call.out)


@rule("async.not_done", ranks=2, host_order=True)
def not_done(t: Trial) -> None:
    """An async call returns without waiting for its peers, and is not `done` before they call."""
    for name in ("all_gather", "all_reduce", "sendrecv"):
        call = Call(t, name)
        if t.rank != 0:
            t.hear(name, [0])
        call.start()
        if t.rank == 0:
            t.require(not call.work.done(), "done() is true before the other ranks have called")
            t.link.tell(name)
        call.finish()


@rule("async.any_order")
def any_order(t: Trial) -> None:
    """Many calls may be in flight, among blocking ones, and each rank may wait in its own order."""
    calls = []
    for index, name in enumerate([*OPERATIONS] * 2):
        block = block_of(t, name, (40, 90 * KIB)[index % 2], "int32")
        calls.append(Call(t, name, block, "int32", root=index % t.size).start())
        if index % 7 == 6:
            Call(t, "all_reduce").run()
    for call in calls[::-1] if t.rank % 2 == 0 else calls[1::2] + calls[::2]:
        call.finish()


@rule("async.progress", ("all_reduce", "all_gather", "message"), ranks=2, host_order=True)
def progress(t: Trial, name: str) -> None:
    """Posted work finishes while the rank that posted it makes no call at all."""
    if name == "message":
        message = Message(t, 0, 1, (MIB + 1,))
        work = message.post()
    else:
        call = Call(t, name, block_of(t, name, MIB, "int32"), "int32").start()
    if t.rank == 0:
        t.doing(f"a computation of its own, with {t.record.doing} in flight")
        t.hear("finished", [1])
    if name == "message":
        message.finish(work)
    else:
        call.finish()
    t.link.tell("finished")


@rule("async.dropped", ranks=2)
def dropped(t: Trial) -> None:
    """A call finishes, with its arrays kept alive, if the caller drops them and the `Work`."""
    message = Message(t, 0, 1, (300 * KIB,))
    if t.rank == 0:
        message.post()
        del message.sent
        gc.collect(1)
        decoys = [t.blank((300 * KIB,), "uint8") for _ in range(3)]  # these take any freed memory
        t.link.tell("dropped")
        del decoys
    elif t.rank == 1:
        t.hear("dropped", [0], 0.05)
        message.run()
    t.doing("barrier() after a dropped isend")
    t.comm.barrier()


@rule("async.close", ends=True)
def close(t: Trial) -> None:
    """`close` finishes the work in flight."""
    calls = [Call(t, name, (70 * KIB,), "int32").start() for name in ("all_reduce", "all_gather")]
    t.doing("close() with two collectives in flight")
    t.comm.close()
    for call in calls:
        call.verify(call.out)
