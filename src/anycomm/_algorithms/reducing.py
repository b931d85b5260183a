"""Reducing collectives built on `post`, with the bounds that moving.py gives."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anycomm._algorithms import moving
from anycomm._algorithms.moving import SEGMENT_BYTES, Rows
from anycomm._core.drivers import Context
from anycomm._dtypes import ITEMSIZE, numpy_dtype
from anycomm.plugin import Buffer
from anycomm.plugin._backend import Stepping

SMALL_BYTES = 16 << 10

_UFUNCS = {"sum": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum}
_UFUNCS |= {"band": np.bitwise_and, "bor": np.bitwise_or, "bxor": np.bitwise_xor}

Kernel = Callable[[NDArray[Any], NDArray[Any]], object]


def _apply(ctx: Context, kernel: Kernel, dst: Buffer, src: Buffer) -> Stepping[None]:
    """Run NumPy code that updates `dst`, on host copies if the buffers are on a device."""
    here = yield from ctx.memory.download(dst)
    other = here if src is dst else (yield from ctx.memory.download(src))
    with np.errstate(all="ignore"):
        kernel(
            *(np.frombuffer(memoryview(data), numpy_dtype(data.dtype)) for data in (here, other))
        )
    ctx.memory.copy(dst, here)


def divide(ctx: Context, dst: Buffer, src: Buffer) -> Stepping[None]:
    """Finish an average."""

    def kernel(out: NDArray[Any], total: NDArray[Any]) -> None:
        np.divide(total, ctx.size, out=out, casting="unsafe")

    if dst.nbytes:
        yield from _apply(ctx, kernel, dst, src)


class Reducer:
    """Accumulates in scratch memory. An average of 16-bit floats is summed in 32 bits, since the
    sum may overflow where the average does not."""

    def __init__(self, ctx: Context, dtype: str, reduction: str) -> None:
        self._ctx, self._average = ctx, reduction == "avg"
        self.reduction = "sum" if self._average else reduction
        self.growth = 2 if self._average and ITEMSIZE[dtype] == 2 else 1
        self._dtype = "float32" if self.growth == 2 else dtype

    def scratch(self, input_bytes: int) -> Buffer:
        return self._ctx.memory.allocate(input_bytes * self.growth).view(self._dtype)

    def load(self, total: Buffer, pieces: Sequence[Buffer]) -> Stepping[None]:
        start = 0
        for piece in pieces:
            part = total[start : start + piece.nbytes * self.growth]
            start += part.nbytes
            if self.growth == 1:
                self._ctx.memory.copy(part, piece)
            elif piece.nbytes:
                yield from _apply(self._ctx, np.copyto, part, piece)

    def add(self, total: Buffer, other: Buffer) -> Stepping[None]:
        if total.nbytes and not self._ctx.memory.reduce(total, other, self.reduction):
            ufunc = _UFUNCS[self.reduction]
            yield from _apply(self._ctx, lambda a, b: ufunc(a, b, out=a), total, other)

    def store(self, out: Buffer, total: Buffer) -> Stepping[None]:
        if self._average:
            yield from divide(self._ctx, out, total)
        else:
            self._ctx.memory.copy(out, total)


class Halving:
    """Reduce-scatter in ceil(log2(size)) rounds, in which a rank sends each other row once."""

    def __init__(self, ctx: Context, reducer: Reducer, most_bytes: int) -> None:
        self._ctx, self._reducer = ctx, reducer
        self._total, self._arrived = reducer.scratch(most_bytes), reducer.scratch(most_bytes)

    def run(self, rows: Sequence[Buffer], out: Buffer) -> Stepping[None]:
        ctx, reducer, total = self._ctx, self._reducer, self._total
        rows = [*rows[ctx.rank :], *rows[: ctx.rank]]
        starts = [0]
        for row in rows:
            starts.append(starts[-1] + row.nbytes * reducer.growth)
        yield from reducer.load(total, rows)
        have = ctx.size
        while have > 1:
            keep = (have + 1) // 2
            arrived = self._arrived[: starts[have - keep]]
            yield ctx.transfer(
                [(total[starts[keep] : starts[have]], ctx.rank + keep)],
                [(arrived, ctx.rank - keep)],
            )
            yield from reducer.add(total[: arrived.nbytes], arrived)
            have = keep
        yield from reducer.store(out, total[: starts[1]])


def reduce_scatter(ctx: Context, x: Buffer, out: Buffer, reduction: str) -> Stepping[None]:
    rows = Rows(x, ctx.size)
    step = max(SEGMENT_BYTES // ctx.size // 64 * 64, 64)
    halving = Halving(ctx, Reducer(ctx, x.dtype, reduction), min(step, out.nbytes) * ctx.size)
    for start in range(0, out.nbytes, step):
        pieces = [rows[rank][start : start + step] for rank in range(ctx.size)]
        yield from halving.run(pieces, out[start : start + step])


def _shares(ctx: Context, data: Buffer, start: int) -> Rows:
    return Rows(data[start : start + SEGMENT_BYTES], ctx.size, ITEMSIZE[data.dtype])


def all_reduce(ctx: Context, x: Buffer, out: Buffer, reduction: str) -> Stepping[None]:
    reducer = Reducer(ctx, x.dtype, reduction)
    if x.nbytes <= SMALL_BYTES:
        yield from _doubling(ctx, reducer, x, out)
        return
    halving = Halving(ctx, reducer, min(x.nbytes, SEGMENT_BYTES))
    for start in range(0, x.nbytes, SEGMENT_BYTES):
        shares, results = _shares(ctx, x, start), _shares(ctx, out, start)
        yield from halving.run([shares[rank] for rank in range(ctx.size)], results[ctx.rank])
        yield from moving.spread(ctx, results, range(ctx.size))


def _doubling(ctx: Context, reducer: Reducer, x: Buffer, out: Buffer) -> Stepping[None]:
    """Recursive doubling among a power of two of the ranks, which act for the rest too."""
    rank, core = ctx.rank, 1 << ctx.size.bit_length() - 1
    total, other = reducer.scratch(x.nbytes), reducer.scratch(x.nbytes)
    yield from reducer.load(total, [x])
    if rank >= core:
        yield ctx.transfer([(total, rank - core)], [])
        yield ctx.transfer([], [(out, rank - core)])
        return
    if rank + core < ctx.size:
        yield ctx.transfer([], [(other, rank + core)])
        yield from reducer.add(total, other)
    for bit in moving.doublings(core):
        yield ctx.transfer([(total, rank ^ bit)], [(other, rank ^ bit)])
        if rank & bit:  # both take the operands in one order, as min(0.0, -0.0) depends on it
            total, other = other, total
        yield from reducer.add(total, other)
    yield from reducer.store(out, total)
    if rank + core < ctx.size:
        yield ctx.transfer([(out, rank + core)], [])


def reduce(
    ctx: Context, x: Buffer, out: Buffer | None, reduction: str, root: int
) -> Stepping[None]:
    reducer = Reducer(ctx, x.dtype, reduction)
    # Between two ranks a tree sends each byte once, and the root sends nothing.
    if x.nbytes <= (SEGMENT_BYTES if ctx.size == 2 else SMALL_BYTES):
        parent, _, children = moving.tree(ctx, root)
        if parent is not None and not children and reducer.growth == 1:
            yield ctx.transfer([(x, parent)], [])
            return
        total, other = reducer.scratch(x.nbytes), reducer.scratch(x.nbytes)
        yield from reducer.load(total, [x])
        for child, _, _ in children:
            yield ctx.transfer([], [(other, child)])
            yield from reducer.add(total, other)
        if parent is not None:
            yield ctx.transfer([(total, parent)], [])
        elif out is not None:
            yield from reducer.store(out, total)
        return
    most = min(x.nbytes, SEGMENT_BYTES)
    halving = Halving(ctx, reducer, most)
    spare = ctx.memory.allocate((most // ctx.size + 15) // 8 * 8).view(x.dtype)
    for start in range(0, x.nbytes, SEGMENT_BYTES):
        shares = _shares(ctx, x, start)
        results = None if out is None else _shares(ctx, out, start)
        own = spare[: shares[ctx.rank].nbytes] if results is None else results[root]
        yield from halving.run([shares[rank] for rank in range(ctx.size)], own)
        yield from moving.collect(ctx, own, results, root)
