"""Failures. Each of these cases breaks its communicator, and the next one gets a new one."""

import contextlib
import pickle
import threading
from collections.abc import Callable

from anycomm import (
    CommError,
    CommTimeoutError,
    MismatchError,
    PeerLostError,
    RemoteError,
    _introspect,
)
from anycomm.harness.conformance._calls import Message
from anycomm.harness.conformance._catalog import rule
from anycomm.harness.conformance._trial import Trial

# Each is given whether this rank is the one that differs.
MISMATCHES: dict[str, Callable[[Trial, bool], object]] = {
    "operation": lambda t, odd: t.comm.barrier() if odd else t.comm.all_reduce(t.array()),
    "length": lambda t, odd: t.comm.all_gather(t.array((2048 if odd else 1024,), "int64")),
    "shape": lambda t, odd: t.comm.all_gather(t.array((2, 3) if odd else (3, 2))),
    "dtype": lambda t, odd: t.comm.all_gather(t.array((4,), "int32" if odd else "float32")),
    "root": lambda t, odd: t.comm.broadcast(t.array(), int(odd)),
    "reduction": lambda t, odd: t.comm.all_reduce(t.array(), "max" if odd else "sum"),
    "object": lambda t, odd: t.comm.all_gather_object(1) if odd else t.comm.all_gather(t.array()),
}


def _needs_meeting(t: Trial) -> None:
    shared = t.on_host and _introspect.one_host(t.comm)
    t.skip_if(not shared, "promised only for host calls among ranks that share memory")


def _blames(t: Trial, error: CommError | None, rank: int, words: str = "") -> None:
    if error is not None:
        t.require(
            error.ranks == (rank,), f"the error blames ranks {error.ranks}, not {rank}: {error}"
        )
        t.require(words in str(error), f"the error lacks {words!r}: {error}")


def _close_after_failure(t: Trial) -> None:
    """For a failure that only some ranks have raised: `close` may be where the rest learn of it."""
    t.link.gather()
    t.doing("close() after another rank's failure")
    with contextlib.suppress(CommError):
        t.comm.close()


def _is_broken(t: Trial) -> None:
    t.raises(CommError, "barrier() on a broken communicator", t.comm.barrier)


@rule("failure.mismatch", MISMATCHES, ranks=2, check=True, ends=True)
def mismatch(t: Trial, kind: str) -> None:
    """With `check=True`, ranks that disagree all raise `MismatchError` at that call. Later calls
    raise at once, and `close` returns."""
    call = f"a call in which the last rank differs in its {kind}"
    error = t.raises(MismatchError, call, lambda: MISMATCHES[kind](t, t.rank == t.last))
    t.require(error is None or error.ranks, "the error blames no rank")
    _is_broken(t)


@rule("failure.mismatch_default", ranks=2, ends=True)
def mismatch_default(t: Trial) -> None:
    """By default, on one host, a mismatch in a blocking call is raised before any data moves."""
    _needs_meeting(t)
    length = 8 if t.rank == t.last else 4
    x, out = t.source()(t.rank, (length,), "int32"), t.blank((t.size, length), "int32")
    call = f"all_gather(int32[{length}]) among ranks with other lengths"
    t.raises(MismatchError, call, lambda: t.comm.all_gather(t.guarded(x).array, out=out.array))
    t.holds(out, "out")


@rule("failure.mismatch_later", ranks=2, check=False, ends=True)
def mismatch_later(t: Trial) -> None:
    """With `check=False`, a mismatch is raised by `close` at the latest."""

    def go_on() -> None:
        MISMATCHES["dtype"](t, t.rank == t.last)
        t.comm.close()

    t.raises(MismatchError, "all_gather() of float32 against int32, then close()", go_on)


@rule("failure.message", ("length", "dtype"), ranks=2, ends=True)
def message(t: Trial, kind: str) -> None:
    """On one host, a receive into an array of the wrong length or dtype raises `MismatchError`, and
    writes nothing."""
    _needs_meeting(t)
    sent = t.guarded(t.source()(0, (4,), "float32"))
    out = t.blank((8,), "float32") if kind == "length" else t.blank((4,), "int32")
    if t.rank == 0:
        t.doing("send(float32[4]) to a receive that differs")
        with contextlib.suppress(MismatchError):  # the send may be over before the receive begins
            t.comm.send(sent.array, 1)
    elif t.rank == 1:
        t.raises(MismatchError, f"recv({out}) of float32[4]", lambda: t.comm.recv(out.array, 0))
        t.holds(out, "out")
    _close_after_failure(t)


@rule("failure.timeout", ("barrier", "recv", "wait"), ranks=2, ends=True)
def timeout(t: Trial, call: str) -> None:
    """A call whose peer doesn't come raises `CommTimeoutError`, which names that rank."""
    t.skip_if(call != "barrier" and t.stream_ordered, "the call is only enqueued on this backend")
    t.doing("barrier()")
    t.comm.barrier()
    t.link.gather()
    attempts: dict[str, Callable[[], object]] = {
        "barrier": lambda: t.comm.barrier(timeout=0.15),
        "recv": lambda: t.comm.recv(t.array(), t.last, timeout=0.15),
        "wait": lambda: t.comm.all_reduce(t.array(), async_op=True).wait(timeout=0.15),
    }
    if t.rank == 0:  # alone, so that no verdict depends on how fast another rank arrives
        error = t.raises(CommTimeoutError, f"{call}(timeout=0.15), alone", attempts[call])
        if error is not None:
            named = t.last in error.ranks and 0 not in error.ranks
            t.require(named, f"the error blames ranks {error.ranks}: {error}")
        _is_broken(t)
    _close_after_failure(t)


@rule("failure.abort", ranks=2, ends=True)
def abort(t: Trial) -> None:
    """`abort` makes the ranks that wait raise `RemoteError`, with its rank and its reason."""
    if t.rank == t.last:
        t.hear("never", [0], 0.02)
        t.doing("abort()")
        t.comm.abort("out of cheese")
    else:
        error = t.raises(RemoteError, "barrier() while a rank aborts", t.comm.barrier)
        _blames(t, error, t.last, "out of cheese")
    _is_broken(t)
    t.link.gather()


@rule("failure.exception", ranks=2, ends=True)
def exception(t: Trial) -> None:
    """An exception that leaves a `with` block reaches the others as `RemoteError`, with its
    traceback."""
    if t.rank == 0:
        t.doing("an exception inside `with comm`")
        with contextlib.suppress(KeyError), t.comm:
            raise KeyError("no such layer")
    else:
        error = t.raises(
            RemoteError, "recv_object() from a rank that raises", lambda: t.comm.recv_object(0)
        )
        _blames(t, error, 0, 'raise KeyError("no such layer")')


@rule("failure.refused", ("argument", "unpicklable"), ranks=2, ends=True)
def refused(t: Trial, kind: str) -> None:
    """If one rank alone refuses a collective and carries on, the others raise `RemoteError`. Its
    next call is not paired with theirs."""
    odd = t.rank == t.last

    def call(bad: bool) -> None:
        if kind == "argument":
            t.comm.all_reduce(t.array(), "mean" if bad else "sum")
        else:
            t.comm.all_gather_object(threading.Lock() if bad else 1)

    if odd:
        t.raises(
            (TypeError, ValueError, pickle.PicklingError),
            f"a call with a bad {kind}",
            lambda: call(True),
        )
        t.raises(CommError, "the call after a refused one", lambda: call(False))
    else:
        _blames(
            t, t.raises(RemoteError, "a call that one rank refuses", lambda: call(False)), t.last
        )


@rule("failure.closed", ranks=2, ends=True)
def closed(t: Trial) -> None:
    """What a rank sent before it closed still arrives. Waiting for more raises `PeerLostError`."""
    last_words = Message(t, 0, 1, (100,))
    if t.rank == 1:
        t.hear("sent", [0], 0.03)
    last_words.run()
    t.link.tell("sent")
    if t.rank == 1:
        call = "recv_object() from a rank that has closed"
        _blames(t, t.raises(PeerLostError, call, lambda: t.comm.recv_object(0)), 0)
        t.link.tell("over")
    elif t.rank != 0:
        t.hear("over", [1])
    t.doing("close()")
    with contextlib.suppress(PeerLostError):
        t.comm.close()
