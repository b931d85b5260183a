"""Failures. Each of these cases breaks its communicator, and the next one gets a new one."""

import asyncio
import contextlib
import pickle
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from anycomm import (
    CommError,
    CommTimeoutError,
    MismatchError,
    PeerLostError,
    RemoteError,
    _arrays,
    wait_any,
)
from anycomm.harness.conformance import _cuda
from anycomm.harness.conformance._calls import Message
from anycomm.harness.conformance._catalog import rule
from anycomm.harness.conformance._context import Context
from anycomm.harness.conformance._streams import LARGE, Computation, Repeatable

# Each function takes the context and `odd`, which is true on the one rank whose call differs.
MISMATCHES: dict[str, Callable[[Context, bool], object]] = {
    "operation": lambda ctx, odd: ctx.comm.barrier() if odd else ctx.comm.all_reduce(ctx.array()),
    "length": lambda ctx, odd: ctx.comm.all_gather(ctx.array((2048 if odd else 1024,), "int64")),
    "shape": lambda ctx, odd: ctx.comm.all_gather(ctx.array((2, 3) if odd else (3, 2))),
    "dtype": lambda ctx, odd: ctx.comm.all_gather(ctx.array((4,), "int32" if odd else "float32")),
    "root": lambda ctx, odd: ctx.comm.broadcast(ctx.array(), int(odd)),
    "reduction": lambda ctx, odd: ctx.comm.all_reduce(ctx.array(), "max" if odd else "sum"),
    "object": lambda ctx, odd: (
        ctx.comm.all_gather_object(1) if odd else ctx.comm.all_gather(ctx.array())
    ),
}


def _needs_host_memory(ctx: Context) -> None:
    ctx.skip_if(not ctx.on_host, "promised only for calls on host memory")


def _expect_blamed(ctx: Context, error: CommError | None, rank: int, words: str = "") -> None:
    if error is not None:
        ctx.expect(
            error.ranks == (rank,), f"the error blames ranks {error.ranks}, not {rank}: {error}"
        )
        ctx.expect(words in str(error), f"the error lacks {words!r}: {error}")


def _close_after_failure(ctx: Context) -> None:
    """Close after a failure that only some ranks have raised. The others may raise it here."""
    ctx.runner.gather()
    ctx.step("close() after another rank's failure")
    with contextlib.suppress(CommError):
        ctx.comm.close()


def _expect_broken(ctx: Context) -> None:
    ctx.expect_raises(CommError, "barrier() on a broken communicator", ctx.comm.barrier)


@rule("failure.mismatch", MISMATCHES, ranks=2, check=True, ends_comm=True)
def mismatch(ctx: Context, kind: str) -> None:
    """With `check=True`, ranks that disagree all raise `MismatchError` at that call. Later calls
    raise at once, and `close` returns."""
    call = f"a call in which the last rank differs in its {kind}"
    error = ctx.expect_raises(
        MismatchError, call, lambda: MISMATCHES[kind](ctx, ctx.rank == ctx.last)
    )
    ctx.expect(error is None or error.ranks, "the error blames no rank")
    _expect_broken(ctx)


@rule("failure.mismatch_later", ranks=2, check=False, ends_comm=True)
def mismatch_later(ctx: Context) -> None:
    """With `check=False`, a mismatch is raised by `close` at the latest."""

    def go_on() -> None:
        MISMATCHES["dtype"](ctx, ctx.rank == ctx.last)
        ctx.comm.close()

    ctx.expect_raises(MismatchError, "all_gather() of float32 against int32, then close()", go_on)


@rule("failure.mismatch_default", ranks=2, ends_comm=True)
def mismatch_default(ctx: Context) -> None:
    """By default, in host memory, on one host or several, a mismatch in a blocking call is raised
    at that call, and writes nothing."""
    _needs_host_memory(ctx)
    length = 8 if ctx.rank == ctx.last else 4
    x, out = ctx.new_data()(ctx.rank, (length,), "int32"), ctx.blank((ctx.size, length), "int32")
    call = f"all_gather(int32[{length}]) among ranks with other lengths"
    ctx.expect_raises(
        MismatchError, call, lambda: ctx.comm.all_gather(ctx.guarded(x).array, out=out.array)
    )
    ctx.expect_memory(out, "out")


@rule("failure.message", ("length", "dtype"), ranks=2, ends_comm=True)
def message(ctx: Context, kind: str) -> None:
    """In host memory, a receive into an array of the wrong length or dtype raises `MismatchError`,
    and writes nothing."""
    _needs_host_memory(ctx)
    sent = ctx.guarded(ctx.new_data()(0, (4,), "float32"))
    out = ctx.blank((8,), "float32") if kind == "length" else ctx.blank((4,), "int32")
    if ctx.rank == 0:
        ctx.step("send(float32[4]) to a receive that differs")
        with contextlib.suppress(MismatchError):  # the send may be over before the receive begins
            ctx.comm.send(sent.array, 1)
    elif ctx.rank == 1:
        ctx.expect_raises(
            MismatchError, f"recv({out}) of float32[4]", lambda: ctx.comm.recv(out.array, 0)
        )
        ctx.expect_memory(out, "out")
    _close_after_failure(ctx)


@rule("failure.container", ("shape", "key", "message"), ranks=2, check=True, ends_comm=True)
def container(ctx: Context, kind: str) -> None:
    """Containers that differ raise `MismatchError` with the path of the first leaf that does, and
    nothing is written."""
    ctx.skip_if(
        kind == "message" and ctx.stream_ordered, "the call is only enqueued on this backend"
    )
    odd, first = ctx.rank == ctx.last, ctx.guarded(ctx.new_data()(ctx.rank, (4,), "float32"))
    key = "beta" if odd and kind == "key" else "bias"
    x = {"a": first.array, "layers": [None, {key: ctx.array((3 + (odd and kind != "key"),))}]}
    action = partial(ctx.comm.recv, x, 0) if kind == "message" else partial(ctx.comm.all_reduce, x)
    if kind == "message" and ctx.rank == 0:
        ctx.step("send() of a container to a receive that differs")
        with contextlib.suppress(MismatchError):
            ctx.comm.send(x, ctx.last)
    elif kind != "message" or odd:
        error = ctx.expect_raises(MismatchError, f"a call that differs in a {kind}", action)
        ctx.expect("['layers'][1]['bias']" in str(error), f"the error lacks the path: {error}")
    ctx.expect_memory(first, "a leaf that matched")
    _close_after_failure(ctx)


async def _awaited(work: Any) -> None:
    await work


@rule(
    "failure.timeout",
    ("barrier", "recv", "wait", "probe", "wait_any", "await"),
    ranks=2,
    ends_comm=True,
)
def timeout(ctx: Context, call: str) -> None:
    """A call whose peer doesn't come raises `CommTimeoutError`, which names that rank."""
    ctx.skip_if(
        call != "barrier" and ctx.stream_ordered, "the call is only enqueued on this backend"
    )
    ctx.step("barrier()")
    ctx.comm.barrier()
    ctx.runner.gather()
    attempts: dict[str, Callable[[], object]] = {
        "barrier": lambda: ctx.comm.barrier(timeout=0.15),
        "recv": lambda: ctx.comm.recv(ctx.array(), ctx.last, timeout=0.15),
        "wait": lambda: ctx.comm.all_reduce(ctx.array(), async_op=True).wait(timeout=0.15),
        "probe": lambda: ctx.comm.probe(timeout=0.15),
        "wait_any": lambda: wait_any([ctx.comm.irecv(ctx.array(), ctx.last)], timeout=0.15),
        "await": lambda: asyncio.run(_awaited(ctx.comm.barrier(async_op=True, timeout=0.15))),
    }
    if ctx.rank == 0:  # only rank 0 calls, so the result doesn't depend on timing
        _expect_timeout(ctx, f"{call}(timeout=0.15), alone", attempts[call], ctx.last)
    _close_after_failure(ctx)


def _expect_timeout(ctx: Context, call: str, action: Callable[[], object], absent: int) -> None:
    error = ctx.expect_raises(CommTimeoutError, call, action)
    if error is not None:
        named = absent in error.ranks and 0 not in error.ranks
        ctx.expect(named, f"the error blames ranks {error.ranks}: {error}")
    _expect_broken(ctx)


def _read_and_go_on(ctx: Context, call: Repeatable) -> None:
    """A call that was only enqueued can't raise, but the next one does."""
    ctx.step(f"the program's own wait for the result of {call}")
    _arrays.to_numpy((call.out or call.x).array)
    ctx.step(f"barrier() after {call}")
    ctx.comm.barrier()


def _expect_the_device_works(ctx: Context) -> None:
    if not ctx.on_host:
        own = Computation(ctx)
        own.enqueue()
        own.verify("after the failure")


@rule("failure.timeout_larger", ranks=2, supervised=True, ends_comm=True)
def timeout_larger(ctx: Context) -> None:
    """So does a large call after a small one, for which the library may connect anew."""
    Repeatable(ctx, "all_reduce").run()
    call = Repeatable(ctx, "all_reduce", LARGE)

    def attempt() -> None:
        call.post(timeout=0.3)
        _read_and_go_on(ctx, call)

    ctx.runner.gather()
    if ctx.rank == 0:
        _expect_timeout(ctx, f"{call}, alone", attempt, ctx.last)
    _close_after_failure(ctx)
    _expect_the_device_works(ctx)


@rule("failure.stuck", ("blocking", "polled", "irecv"), ranks=2, streams=True, ends_comm=True)
def stuck(ctx: Context, form: str) -> None:
    """A kernel that waits past its deadline is ended, which frees a host that waits for the device.
    `done()` or the next call raises `CommTimeoutError`, and the device works afterwards."""
    call = Repeatable(ctx, "message" if form == "irecv" else "all_reduce")
    call.run("blocking" if form == "blocking" else "async")

    def attempt() -> None:
        work = call.post(timeout=0.3, async_op=form != "blocking")
        while form == "polled" and not work.done():
            time.sleep(0.001)
        if form == "irecv":
            call.join(work)
        _read_and_go_on(ctx, call)

    ctx.runner.gather()
    if ctx.rank == 0:
        _expect_timeout(ctx, f"{call}, alone", attempt, 1)
    _close_after_failure(ctx)
    _expect_the_device_works(ctx)


@rule("failure.abort", ranks=2, ends_comm=True)
def abort(ctx: Context) -> None:
    """`abort` makes the ranks that wait raise `RemoteError`, with its rank and its reason."""
    if ctx.rank == ctx.last:
        ctx.wait_for("never", [0], 0.02)
        ctx.step("abort()")
        ctx.comm.abort("out of cheese")
    else:
        error = ctx.expect_raises(RemoteError, "barrier() while a rank aborts", ctx.comm.barrier)
        _expect_blamed(ctx, error, ctx.last, "out of cheese")
    _expect_broken(ctx)
    ctx.runner.gather()


@rule("failure.exception", ranks=2, ends_comm=True)
def exception(ctx: Context) -> None:
    """An exception that leaves a `with` block reaches the others as `RemoteError`, with its
    traceback."""
    if ctx.rank == 0:
        ctx.step("an exception inside `with comm`")
        with contextlib.suppress(KeyError), ctx.comm:
            raise KeyError("no such layer")
    else:
        error = ctx.expect_raises(
            RemoteError, "recv_object() from a rank that raises", lambda: ctx.comm.recv_object(0)
        )
        _expect_blamed(ctx, error, 0, 'raise KeyError("no such layer")')


@rule("failure.refused", ("argument", "unpicklable"), ranks=2, ends_comm=True)
def refused(ctx: Context, kind: str) -> None:
    """If one rank alone refuses a collective and carries on, the others raise `RemoteError`. Its
    next call is not paired with theirs."""
    odd = ctx.rank == ctx.last

    def call(bad: bool) -> None:
        if kind == "argument":
            ctx.comm.all_reduce(ctx.array(), "mean" if bad else "sum")
        else:
            ctx.comm.all_gather_object(threading.Lock() if bad else 1)

    if odd:
        ctx.expect_raises(
            (TypeError, ValueError, pickle.PicklingError),
            f"a call with a bad {kind}",
            lambda: call(True),
        )
        ctx.expect_raises(CommError, "the call after a refused one", lambda: call(False))
    else:
        _expect_blamed(
            ctx,
            ctx.expect_raises(RemoteError, "a call that one rank refuses", lambda: call(False)),
            ctx.last,
        )


@rule("failure.closed", ranks=2, ends_comm=True)
def closed(ctx: Context) -> None:
    """What a rank sent before it closed still arrives. Waiting for more raises `PeerLostError`."""
    last_message = Message(ctx, 0, 1, (100,))
    if ctx.rank == 1:
        ctx.wait_for("sent", [0], 0.03)
    last_message.run()
    ctx.runner.publish("sent")
    if ctx.rank == 1:
        call = "recv_object() from a rank that has closed"
        _expect_blamed(
            ctx, ctx.expect_raises(PeerLostError, call, lambda: ctx.comm.recv_object(0)), 0
        )
        ctx.runner.publish("over")
    elif ctx.rank != 0:
        ctx.wait_for("over", [1])
    ctx.step("close()")
    with contextlib.suppress(PeerLostError):
        ctx.comm.close()


# These come last, since the ranks must be started again after each.


def _lose_the_last_rank(ctx: Context, attempt: Callable[[], None]) -> None:
    own = Repeatable(ctx, "message", root=ctx.last)
    own.run("async")
    ctx.runner.gather()
    if ctx.rank == ctx.last:
        if ctx.stream_ordered:
            own.post(async_op=True)  # it dies with a kernel of its own running
        ctx.wait_for("calling", ctx.ranks[:-1])
        time.sleep(0.3)  # they must raise in any case, but are best caught deep in the call
        ctx.runner.die()
    ctx.runner.publish("calling")
    error = ctx.expect_raises(PeerLostError, "a call whose peer is killed", attempt)
    _expect_blamed(ctx, error, ctx.last)
    _expect_broken(ctx)
    ctx.step("close() after a rank was killed")
    with contextlib.suppress(CommError):
        ctx.comm.close()
    _expect_the_device_works(ctx)


def _call_and_go_on(ctx: Context, call: Repeatable) -> None:
    call.post()
    ctx.step(f"barrier() after {call}")
    ctx.comm.barrier()


@rule("failure.killed_in_call", ranks=2, kills=True)
def killed_in_call(ctx: Context) -> None:
    """If a rank is killed while the others wait for it, they raise `PeerLostError`, which names it.
    The device works afterwards."""
    call = Repeatable(ctx, "all_reduce")
    call.run()
    _lose_the_last_rank(ctx, lambda: _call_and_go_on(ctx, call))


@rule("failure.killed_larger", ranks=2, supervised=True, kills=True)
def killed_larger(ctx: Context) -> None:
    """The same holds in a large call after a small one, for which the library may connect anew."""
    Repeatable(ctx, "all_reduce").run()
    call = Repeatable(ctx, "all_reduce", LARGE)
    _lose_the_last_rank(ctx, lambda: _call_and_go_on(ctx, call))


@rule("failure.killed_in_wait", ranks=2, streams=True, kills=True)
def killed_in_wait(ctx: Context) -> None:
    """The same holds while the program is in its own wait for the device, outside any call."""
    call = Repeatable(ctx, "all_reduce")
    call.run("async")

    def attempt() -> None:
        call.enqueue("async")
        _read_and_go_on(ctx, call)

    _lose_the_last_rank(ctx, attempt)


@rule("failure.killed_stalled", ("gil", "queue"), ranks=2, supervised=True, kills=True)
def killed_stalled(ctx: Context, how: str) -> None:
    """The same holds while the program waits for the device with the GIL held, and while it is
    blocked because it has filled the device's queue."""
    call = Repeatable(ctx, "all_reduce")
    call.run()

    def attempt() -> None:
        for _ in range(4096 if how == "queue" else 1):
            ctx.comm.all_reduce(call.x.array)
        _cuda.synchronize_with_the_gil()
        _read_and_go_on(ctx, call)

    _lose_the_last_rank(ctx, attempt)
