"""Calls in CUDA graphs, and beside them."""

import contextlib
import time
from collections.abc import Callable, Iterator

import numpy as np

from anycomm._core.clock import LOOK_SECONDS
from anycomm.harness.conformance._catalog import rule
from anycomm.harness.conformance._context import Context
from anycomm.harness.conformance._cuda import Graph
from anycomm.harness.conformance._streams import (
    CALLS,
    Computation,
    Repeatable,
    on_stream,
    peers_held,
    settle,
    stream,
)

FORMS = ("blocking", "async")


@contextlib.contextmanager
def _graph(ctx: Context) -> Iterator[Graph]:
    """An empty graph, whose stream is current within the block."""
    ctx.skip_if(ctx.comm.device.kind != "cuda", "only CUDA devices have graphs")
    with on_stream(ctx), Graph(stream(ctx)) as graph:
        yield graph


@contextlib.contextmanager
def _capturing(ctx: Context, graph: Graph, what: object) -> Iterator[None]:
    ctx.step(f"the start of a capture of {what}")
    with graph.capture():
        yield
        ctx.step(f"the end of a capture of {what}")


def _replay(ctx: Context, graph: Graph, *parts: Repeatable | Computation, times: int = 3) -> None:
    for number in range(1, times + 1):
        for part in parts:
            part.renew()
        ctx.step(f"replay {number} of the graph")
        graph.replay()
        for part in parts:
            part.verify(f"after replay {number}")


@rule("capture.call", CALLS, ranks=2, supervised=True)
def call(ctx: Context, name: str) -> None:
    """A call with `out`, blocking or async with its `wait`, can be captured in a CUDA graph. Each
    replay works on the data that is there then, and the call still works outside the graph."""
    for form in FORMS:
        with _graph(ctx) as graph:
            call = Repeatable(ctx, name, root=ctx.last)
            call.run(form)
            with _capturing(ctx, graph, f"{form} {call}"):
                call.enqueue(form)
            _replay(ctx, graph, call)
            call.run(form)


@rule("capture.program", ranks=2, supervised=True)
def program(ctx: Context) -> None:
    """One graph may hold several calls, with other work between a start and its `wait`. Replays and
    calls outside the graph may alternate, with no wait on the host."""
    with _graph(ctx) as graph:
        first, second = Repeatable(ctx, "all_reduce", 300_001), Repeatable(ctx, "all_gather")
        message, between = Repeatable(ctx, "message"), Computation(ctx)
        eager = [Repeatable(ctx, name) for name in ("all_gather", "sendrecv")]

        def body() -> None:
            work = first.post(async_op=True)
            between.enqueue()
            first.join(work)
            message.enqueue("async")
            second.enqueue()

        body()
        for call in eager:
            call.run()
        with _capturing(ctx, graph, "several calls"):
            body()
        _replay(ctx, graph, first, second, message, between, times=2)
        parts = [first, second, message, *eager]
        for form in FORMS:
            for part in parts:
                part.renew()
            for call in eager:
                ctx.step("a replay between other calls")
                graph.replay()
                call.enqueue(form)
            for part in parts:
                part.verify("after replays between other calls")


@rule("capture.refused", ranks=2, device=True)
def refused(ctx: Context) -> None:
    """During a capture, a call that must block the host raises `RuntimeError`: `barrier`, `split`,
    the object and `_v` calls, calls on host arrays, and any call on a backend other than NCCL's.
    The capture and the communicator stay usable."""
    comm = ctx.comm
    with _graph(ctx) as graph:
        call, own, x = Repeatable(ctx, "all_reduce"), Computation(ctx), ctx.array()
        attempts: dict[str, Callable[[], object]] = {
            "barrier()": comm.barrier,
            "all_gather_object()": lambda: comm.all_gather_object(1),
            "send_object()": lambda: comm.send_object(1, ctx.next),
            "recv_object()": lambda: comm.recv_object(ctx.previous),
            "all_gather_v()": lambda: comm.all_gather_v(x),
            "all_to_all_v()": lambda: comm.all_to_all_v([x] * ctx.size),
            "all_reduce() of a host array": lambda: comm.all_reduce(np.ones(4)),
            "split()": lambda: comm.split(0),
        }
        if not ctx.stream_ordered:  # which takes host arrays without touching the device
            attempts = {}
        if not ctx.supervised:
            attempts[str(call)] = call.post
        captured: list[Repeatable | Computation] = [own, *[call] * ctx.supervised]
        call.run()
        own.enqueue()
        with _capturing(ctx, graph, "refused calls"):
            for name, attempt in attempts.items():
                error = ctx.expect_raises(RuntimeError, f"{name} during a capture", attempt)
                if error is not None and "captur" not in str(error).lower():
                    raise error
            for part in captured:
                part.enqueue()
        _replay(ctx, graph, *captured, times=1)
        call.run()
        ctx.step("all_gather_object() after refused calls")
        ctx.expect_equal(comm.all_gather_object(ctx.rank), ctx.ranks)


@rule("capture.in_flight", ("same_stream", "other_stream"), ranks=2, supervised=True)
def in_flight(ctx: Context, where: str) -> None:
    """A capture is not spoilt by earlier calls that wait, and then finish, while it is open."""
    number = int(where == "other_stream")
    with _graph(ctx) as graph:
        own = Computation(ctx)
        own.enqueue()
        settle(ctx)
        with on_stream(ctx, number):
            calls = Repeatable(ctx, "all_reduce"), Repeatable(ctx, "all_gather")
            for call, form in zip(calls, FORMS, strict=True):
                call.run(form)
                call.renew()
            settle(ctx)
        with contextlib.ExitStack() as capture:
            with peers_held(ctx) as early:
                with on_stream(ctx, number):
                    calls[0].post()
                    work = calls[1].post(async_op=True)
                if early:
                    capture.enter_context(_capturing(ctx, graph, "a copy, with calls in flight"))
                    own.enqueue()
                    time.sleep(3 * LOOK_SECONDS)  # for anycomm's threads to look at the calls
            if early:
                ctx.wait_for("finished", ctx.ranks[1:])
                time.sleep(3 * LOOK_SECONDS)
        with on_stream(ctx, number):
            calls[1].join(work)
            for call in calls:
                call.verify()
        ctx.runner.publish("finished")
        if early:
            _replay(ctx, graph, own, times=1)


@rule("capture.close", ranks=2, supervised=True, ends_comm=True)
def close(ctx: Context) -> None:
    """`close` returns while a graph that holds the communicator's calls is alive, and the graph can
    be destroyed afterwards."""
    with _graph(ctx) as graph:
        calls = [Repeatable(ctx, name) for name in ("all_reduce", "sendrecv")]
        for call in calls:
            call.run()
        with _capturing(ctx, graph, "a collective and an exchange"):
            for call in calls:
                call.enqueue()
        _replay(ctx, graph, *calls, times=1)
        ctx.step("close() with a graph alive")
        ctx.comm.close()
        ctx.step("destroying the graph after close()")
    own = Computation(ctx)
    own.enqueue()
    own.verify("after the graph was destroyed")
