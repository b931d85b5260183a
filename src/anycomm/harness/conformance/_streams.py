"""What the cases on streams are built from.

They leave a kernel waiting for a peer on purpose. On a real device, a first launch, an allocation
or a first connection may wait for that kernel, so a case makes its arrays beforehand, and rehearses
every step with no rank held back.
"""

import contextlib
import math
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

from anycomm import _arrays
from anycomm._core.view import view_of
from anycomm._device import Device
from anycomm.harness.conformance._context import Context
from anycomm.harness.conformance._guarded import GuardedArray, blank
from anycomm.harness.operations import OPERATIONS, Operation, Where

SMALL = 1031
LARGE = (4 << 20) + 3
"""Elements: more than NCCL buffers for a peer, and enough for it to change its algorithm."""


def _message(comm: Any, x: Any, out: Any, at: Where, async_op: bool = False, **options: Any) -> Any:
    sender = (at.root + 1) % at.size
    if at.rank == sender:
        return (comm.isend if async_op else comm.send)(x, at.root, **options)
    if at.rank == at.root:
        return (comm.irecv if async_op else comm.recv)(out, sender, **options)
    return None


CALLS = OPERATIONS | {
    "message": Operation(  # to the root, from the rank after it
        "message",
        _message,
        lambda xs, at: xs[(at.root + 1) % at.size],
        lambda size: 1.0,
        root_output=True,
        rooted=True,
    )
}


class Repeatable:
    """A call whose arrays stay in place, so that it can be made or replayed on new data."""

    def __init__(self, ctx: Context, name: str, count: int = SMALL, root: int = 0) -> None:
        op = self._op = CALLS[name]
        self._ctx, self._where = ctx, Where(ctx.rank, ctx.size, root=root)
        self.x = ctx.blank(op.input_shape((count,), ctx.size), "int32")
        self.out: GuardedArray | None = self.x if op.in_place else None
        if not op.in_place and (ctx.rank == root or not op.root_output):
            self.out = ctx.blank(op.output_shape((count,), ctx.size), "int32")
        self._text = f"{name}({self.x}{f', root={root}' * op.rooted}) on {ctx.framework} arrays"
        self.renew()

    def __str__(self) -> str:
        return self._text

    def renew(self) -> None:
        ctx, draw = self._ctx, self._ctx.new_data()
        inputs = [draw(rank, self.x.content.shape, "int32") for rank in ctx.ranks]
        self.expected = self._op.expected(inputs, self._where)
        if self.out is not None:
            self.out.refill(blank(self.out.content.shape, self.out.content.dtype))
        self.x.refill(inputs[ctx.rank])

    def post(self, **options: Any) -> Any:
        """Make the call, and check nothing yet."""
        self._ctx.step(f"{'async ' * options.get('async_op', False)}{self}")
        out = self.out and self.out.array
        return self._op.call(self._ctx.comm, self.x.array, out, self._where, **options)

    def join(self, work: Any) -> None:
        if work is not None:  # a rank that has no part in a message has none
            self._ctx.step(f"wait() for {self}")
            work.wait()

    def enqueue(self, form: str = "blocking") -> None:
        if form == "blocking":
            self.post()
        else:
            self.join(self.post(async_op=True))

    def verify(self, when: str = "") -> None:
        self._ctx.step(f"reading the arrays of {self} {when}".rstrip())
        if self.out is not None:
            self._ctx.expect_memory(self.out, "the result", self.expected)
        if self.out is not self.x:
            self._ctx.expect_memory(self.x, "the input")

    def run(self, form: str = "blocking") -> None:
        self.renew()
        self.enqueue(form)
        self.verify()


def copy(ctx: Context, dst: GuardedArray, src: GuardedArray) -> None:
    """Enqueue a copy within the device."""
    _arrays.adapter_named(ctx.framework).copy(view_of(dst.array).buffer, view_of(src.array).buffer)


class Computation:
    """Work of the program's own, on the current stream."""

    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self._source, self._target = (ctx.blank((SMALL,), "int32") for _ in range(2))
        self.renew()

    def renew(self) -> None:
        self._source.refill(self._ctx.new_data()(self._ctx.rank, (SMALL,), "int32"))

    def enqueue(self) -> None:
        self._ctx.step("a copy of the program's own")
        copy(self._ctx, self._target, self._source)

    def verify(self, when: str = "") -> None:
        self._ctx.step(f"reading a copy of the program's own {when}".rstrip())
        self._ctx.expect_memory(self._target, "it", self._source.content)


@cache
def _stream(framework: str, device: Device, number: int) -> int:
    return _arrays.adapter_named(framework).new_stream(device)


def stream(ctx: Context, number: int = 0) -> int:
    """One of the suite's own streams, none of which is the default one."""
    return _stream(ctx.framework, ctx.comm.device, number)


def on_stream(ctx: Context, number: int = 0) -> AbstractContextManager[object]:
    return _arrays.adapter_named(ctx.framework).using(ctx.comm.device, stream(ctx, number))


def settle(ctx: Context, seconds: float = math.inf) -> bool:
    """Wait for the current stream alone. False if `seconds` passed first."""
    event = _arrays.adapter_named(ctx.framework).record(ctx.comm.device)
    deadline = time.monotonic() + seconds
    while not event.done():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.0005)
    return True


REHEARSED = (False, True)
"""The values of `held` for a rehearsal and then the test."""


@contextlib.contextmanager
def peers_held(ctx: Context, held: bool = True) -> Iterator[bool]:
    """With `held`, the other ranks enter once rank 0 has left. Gives whether this rank is early."""
    topic = f"released {ctx.serial()}"
    settle(ctx)
    ctx.runner.gather()
    if held and ctx.rank != 0:
        ctx.wait_for(topic, [0])
    yield held and ctx.rank == 0
    if ctx.rank == 0:
        ctx.runner.publish(topic)
