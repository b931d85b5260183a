"""Buffers over 2 GiB, between the first two ranks. Each needs about 5 GiB of memory."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from anycomm import _arrays
from anycomm.harness.conformance._catalog import rule
from anycomm.harness.conformance._context import Context
from anycomm.harness.conformance._data import difference, label
from anycomm.harness.operations import OPERATIONS, Array, Where

# The data repeats with a prime period, so an offset that wraps at a power of two gives wrong
# values.
PERIOD = 1_000_003
ROWS = (1 << 31) // PERIOD + 1
TIMEOUT = 600.0


@contextlib.contextmanager
def _pair(ctx: Context) -> Iterator[Context | None]:
    if ctx.size == 2:
        yield ctx
    else:
        with ctx.split(int(ctx.rank > 1)) as sub:
            yield sub if ctx.rank < 2 else None


def _tiled(ctx: Context, period: Array, rows: int) -> Any:
    tiled = np.repeat(period[..., None, :], rows, axis=-2)
    return (
        tiled
        if ctx.framework == "numpy"
        else _arrays.from_numpy(tiled, ctx.framework, ctx.comm.device)
    )


def _repeats(ctx: Context, array: Any, period: Array, rows: int, what: str) -> None:
    got = array if isinstance(array, np.ndarray) else _arrays.to_numpy(array)
    ctx.expect_equal(got.shape, (*period.shape[:-1], rows, PERIOD), f"the shape of {what}")
    for row in range(got.shape[-2]):
        if fault := difference(got[..., row, :], period):
            ctx.expect(False, f"row {row} of {what} {fault}")
            return


@rule("huge.collective", OPERATIONS, ranks=2)
def collective(world: Context, name: str) -> None:
    """A call whose largest buffer has more than 2^31 elements is right."""
    with _pair(world) as ctx:
        if ctx is None:
            return
        op, where, draw = OPERATIONS[name], Where(ctx.rank, 2), ctx.new_data()
        rows = -(-ROWS // op.blocks(2))
        inputs = [draw(rank, op.input_shape((PERIOD,), 2), "uint8") for rank in ctx.ranks]
        expected = op.expected(inputs, where)
        ctx.step(f"{name}({label('uint8', op.input_shape((rows, PERIOD), 2))})", TIMEOUT)
        x = _tiled(ctx, inputs[ctx.rank], rows)
        out = None
        if expected is not None and name in ("scatter", "sendrecv"):
            out = _tiled(ctx, np.zeros_like(expected), rows)
        got = op.call(ctx.comm, x, out, where, timeout=TIMEOUT)
        if expected is not None:
            _repeats(ctx, got if out is None else out, expected, rows, "the result")
        ctx.comm.barrier(timeout=TIMEOUT)


@rule("huge.object", ("array", "bytes"), ranks=2)
def in_object(world: Context, kind: str) -> None:
    """An object arrives whole if it holds an array over 2 GiB, or if its pickle is that long."""
    with _pair(world) as ctx:
        if ctx is None:
            return
        period = ctx.new_data()(0, (PERIOD,), "uint8")
        ctx.step(f"send_object() and recv_object() of 2 GiB of {kind}", TIMEOUT)
        if ctx.rank == 0:
            payload = _tiled(ctx, period, ROWS) if kind == "array" else period.tobytes() * ROWS
            ctx.comm.send_object({"payload": payload}, 1, timeout=TIMEOUT)
        else:
            got = ctx.comm.recv_object(0, timeout=TIMEOUT)["payload"]
            if kind == "bytes":
                got = np.frombuffer(got, np.uint8).reshape(-1, PERIOD)
            _repeats(ctx, got, period, ROWS, "the payload")
        ctx.comm.barrier(timeout=TIMEOUT)
