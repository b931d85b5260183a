"""Buffers over 2 GiB, between the first two ranks. Each needs about 5 GiB of memory."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from anycomm import _arrays
from anycomm.harness.conformance._catalog import rule
from anycomm.harness.conformance._data import difference, label
from anycomm.harness.conformance._trial import Trial
from anycomm.harness.operations import OPERATIONS, Array, Where

# Data repeats with this period, a prime, so an offset that wraps at a power of two shows.
PERIOD = 1_000_003
ROWS = (1 << 31) // PERIOD + 1
PATIENCE = 600.0


@contextlib.contextmanager
def _pair(t: Trial) -> Iterator[Trial | None]:
    if t.size == 2:
        yield t
    else:
        with t.split(int(t.rank > 1)) as sub:
            yield sub if t.rank < 2 else None


def _tiled(t: Trial, period: Array, rows: int) -> Any:
    tiled = np.repeat(period[..., None, :], rows, axis=-2)
    return (
        tiled if t.framework == "numpy" else _arrays.from_numpy(tiled, t.framework, t.comm.device)
    )


def _repeats(t: Trial, array: Any, period: Array, rows: int, what: str) -> None:
    got = array if isinstance(array, np.ndarray) else _arrays.to_numpy(array)
    t.equal(got.shape, (*period.shape[:-1], rows, PERIOD), f"the shape of {what}")
    for row in range(got.shape[-2]):
        if fault := difference(got[..., row, :], period):
            t.require(False, f"row {row} of {what} {fault}")
            return


@rule("huge.collective", OPERATIONS, ranks=2)
def collective(world: Trial, name: str) -> None:
    """A call whose largest buffer has more than 2^31 elements is right."""
    with _pair(world) as t:
        if t is None:
            return
        op, where, draw = OPERATIONS[name], Where(t.rank, 2), t.source()
        rows = -(-ROWS // op.blocks(2))
        inputs = [draw(rank, op.input_shape((PERIOD,), 2), "uint8") for rank in t.ranks]
        expected = op.expected(inputs, where)
        t.doing(f"{name}({label('uint8', op.input_shape((rows, PERIOD), 2))})", PATIENCE)
        x = _tiled(t, inputs[t.rank], rows)
        out = None
        if expected is not None and name in ("scatter", "sendrecv"):
            out = _tiled(t, np.zeros_like(expected), rows)
        got = op.call(t.comm, x, out, where, timeout=PATIENCE)
        if expected is not None:
            _repeats(t, got if out is None else out, expected, rows, "the result")
        t.comm.barrier(timeout=PATIENCE)


@rule("huge.object", ("array", "bytes"), ranks=2)
def in_object(world: Trial, kind: str) -> None:
    """An object arrives whole if it holds an array over 2 GiB, or if its pickle is that long."""
    with _pair(world) as t:
        if t is None:
            return
        period = t.source()(0, (PERIOD,), "uint8")
        t.doing(f"send_object() and recv_object() of 2 GiB of {kind}", PATIENCE)
        if t.rank == 0:
            payload = _tiled(t, period, ROWS) if kind == "array" else period.tobytes() * ROWS
            t.comm.send_object({"payload": payload}, 1, timeout=PATIENCE)
        else:
            got = t.comm.recv_object(0, timeout=PATIENCE)["payload"]
            if kind == "bytes":
                got = np.frombuffer(got, np.uint8).reshape(-1, PERIOD)
            _repeats(t, got, period, ROWS, "the payload")
        t.comm.barrier(timeout=PATIENCE)
