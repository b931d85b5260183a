"""The fixed-shape collectives: values, dtypes, reductions and sizes."""

import hashlib

import numpy as np

from anycomm import _arrays, _introspect
from anycomm._dtypes import DTYPES, numpy_dtype, reductions_of
from anycomm.harness.conformance._calls import MOVING, REDUCING, Call, Message, block_of, run_all
from anycomm.harness.conformance._catalog import rule
from anycomm.harness.conformance._context import Context
from anycomm.harness.operations import OPERATIONS, Array, Shape

KIB, MIB = 1 << 10, 1 << 20
FLOATS = tuple(dtype for dtype in DTYPES if "float" in dtype)


def roots(ctx: Context) -> list[int]:
    """The roots to try: every rank of a small world, or the first and last three of a large one."""
    return ctx.ranks if ctx.size <= 6 else [*ctx.ranks[:3], *ctx.ranks[-3:]]


def segmented(ctx: Context) -> list[int]:
    """A size that is cut into many segments between hosts, the last one short. None on one host."""
    return [] if _introspect.one_host(ctx.comm) else [9 * MIB + 4321]


def late_barrier(ctx: Context) -> None:
    for late in sorted({0, ctx.size // 2, ctx.last}):
        topic, others = f"left {late}", [rank for rank in ctx.ranks if rank != late]
        ctx.step(f"barrier() with rank {late} late")
        ctx.runner.gather()
        if ctx.rank == late:
            early = ctx.wait_for(topic, others, 0.06)
            ctx.expect(not early, f"ranks {early} left it before this rank had called it")
        ctx.comm.barrier()
        ctx.runner.publish(topic)


@rule("basics.attributes")
def attributes(ctx: Context) -> None:
    """`rank` and `size` are the launcher's, and `local_rank` is within the world."""
    ctx.step("init()")
    ctx.expect_equal(
        (ctx.comm.rank, ctx.comm.size), (ctx.runner.rank, ctx.runner.size), "(rank, size)"
    )
    ctx.expect(ctx.comm.local_rank in ctx.ranks, f"local_rank is {ctx.comm.local_rank}")
    ctx.step("barrier()")
    ctx.expect_equal(ctx.comm.barrier(), None)


@rule("basics.barrier", ranks=2)
def barrier(ctx: Context) -> None:
    """No rank leaves `barrier` before every rank has called it."""
    late_barrier(ctx)


@rule("basics.second_init")
def second_init(ctx: Context) -> None:
    """A second `init` works beside the first, and closing it, twice, leaves the first open."""
    other = ctx.init()
    for context in (ctx.with_comm(other, 1), ctx, ctx.with_comm(other, 2)):
        Call(context, "all_gather").run()
        Call(context, "sendrecv").run()
    ctx.step("close(), twice")
    other.close()
    other.close()
    Call(ctx, "all_reduce").run()


@rule("move.values", MOVING)
def moved(ctx: Context, name: str) -> None:
    """Each block arrives where NumPy's reference puts it, from any root. Inputs are unchanged."""
    for root in roots(ctx) if OPERATIONS[name].rooted else [0]:
        for block in ((1,), (5, 3), (2, 3, 67)):
            Call(ctx, name, block, "int32", root=root).run()


@rule("move.dtype", DTYPES)
def moved_dtype(ctx: Context, dtype: str) -> None:
    """Every bit of every dtype is moved unchanged, NaN payloads included."""
    for index, name in enumerate(MOVING):
        Call(ctx, name, (67,), dtype, root=index % ctx.size).run()


@rule("reduce.values", REDUCING)
def reduced(ctx: Context, name: str) -> None:
    """The result is the reference's, on any root, with fewer elements than ranks or more. With
    `out`, and on a rank other than the root, `x` is unchanged."""
    for root in roots(ctx) if OPERATIONS[name].rooted else [0]:
        for block in ((1,), (ctx.size + 1,), (2, 3, 67)):
            Call(ctx, name, block, "int32", root=root).run()


@rule("reduce.dtype", DTYPES)
def reduced_dtype(ctx: Context, dtype: str) -> None:
    """Each reduction that the dtype takes is right in each reducing call: bool as "or" and "and",
    integers exact and wrapping, `min` and `max` exact, and other floats within the bound."""
    for index, reduction in enumerate(reductions_of(dtype)):
        for name in REDUCING:
            # Long enough for a library's vector loop, which may saturate, and its scalar tail.
            Call(ctx, name, (131,), dtype, reduction, root=index % ctx.size).run()


@rule("reduce.exact", FLOATS)
def exact(ctx: Context, dtype: str) -> None:
    """A float sum is exact if every partial sum can be represented, and infinities are kept."""
    ctx.skip_if(dtype not in ctx.dtypes, f"{ctx.framework} has no {dtype}")

    def data(rank: int, shape: Shape) -> Array:
        whole = (np.arange(np.prod(shape)).reshape(shape) + rank) % 3 + 1.0
        whole *= rank < 64  # bfloat16 holds whole numbers up to 256
        if rank == ctx.last:
            whole[..., :2] = np.inf, -np.inf
        return whole.astype(numpy_dtype(dtype))

    for name in REDUCING:
        Call(ctx, name, (37,), dtype, data=data).run()
    for reduction in ("min", "max"):
        Call(ctx, "all_reduce", (37,), dtype, reduction, data=data).run()


@rule("reduce.same_bits", FLOATS, ranks=2)
def same_bits(ctx: Context, dtype: str) -> None:
    """`all_reduce` gives every rank the same bits, although float sums depend on their order."""
    calls = [(3, "sum"), (131, "avg"), (1021, "prod"), (40_001, "sum")]
    for count, reduction in calls + [(nbytes // 8, "sum") for nbytes in segmented(ctx)]:
        result = Call(ctx, "all_reduce", (count,), dtype, reduction).run().result
        digests = ctx.runner.gather(hashlib.sha256(_arrays.to_numpy(result).tobytes()).hexdigest())
        ctx.expect(digests[ctx.rank] == digests[0], "the result's bits differ from rank 0's")


@rule("size.collective", OPERATIONS)
def sizes(ctx: Context, name: str) -> None:
    """Results are right on both sides of eager limits, chunk sizes and changes of algorithm: at
    odd lengths from 100 bytes to over 4 MiB, and over 9 MiB between hosts."""
    ladder = (100, 1 * KIB, 4 * KIB, 16 * KIB, 64 * KIB, 256 * KIB, MIB, 4 * MIB + 12345)
    for index, nbytes in enumerate(ladder):
        dtype = "uint8" if name in MOVING else ("float32", "int32")[index % 2]
        Call(ctx, name, block_of(ctx, name, nbytes, dtype), dtype, root=index % ctx.size).run()
    blocks = OPERATIONS[name].blocks(ctx.size)
    Call(ctx, name, (MIB // 2 // blocks,), "int32", root=ctx.last, out="none").run()
    for nbytes in segmented(ctx):
        # The average of a narrow float is the reduction that takes the most steps.
        dtype = "uint8" if name in MOVING else "float16"
        Call(ctx, name, block_of(ctx, name, nbytes, dtype), dtype, "avg", root=ctx.last).run()


@rule("size.message", ranks=2)
def message_sizes(ctx: Context) -> None:
    """Messages of each power of two up to 4 MiB arrive whole, as do those a byte to either side,
    and one of 17 MiB."""
    lengths = sorted({(1 << power) + step for power in range(1, 23) for step in (-1, 0, 1)})
    for index, length in enumerate([*lengths, 17 * MIB + 3]):
        src, dst = (0, ctx.last) if index % 4 else (ctx.last, 0)
        Message(ctx, src, dst, (length,)).run()


@rule("size.stream", ranks=2)
def stream(ctx: Context) -> None:
    """A long run of messages of uneven lengths, which wraps any ring many times, arrives intact."""
    for index in range(120):
        Message(ctx, 0, 1, (1 + (index * 7919) % (90_001 if index % 2 else 3001),)).run()


@rule("size.burst", ranks=2)
def burst(ctx: Context) -> None:
    """More small messages than a queue is likely to hold may be sent before any is received."""
    messages = [Message(ctx, 1, 0, (1 + index,)) for index in range(100)]
    if ctx.rank == 0:
        ctx.wait_for("posted", [1], 0.1)
    works = [message.post() for message in messages]
    ctx.runner.publish("posted")
    for message, work in zip(messages, works, strict=True):
        message.finish(work)


@rule("size.repeat")
def repeat(ctx: Context) -> None:
    """In collectives that follow each other with no pause, none sees the data of another."""
    names = list(OPERATIONS) * 6
    calls = [
        Call(ctx, name, (1 + index * 211,), "int32", root=index % ctx.size)
        for index, name in enumerate(names)
    ]
    ctx.step(f"{len(calls)} collectives in a row")
    results = [call.op.call(ctx.comm, call.x, call.out, call.where) for call in calls]
    for call, result in zip(calls, results, strict=True):
        ctx.state.step = f"{call}, among {len(calls)} collectives in a row"
        call.verify(result)


@rule("unchecked.barrier", ranks=2, check=False)
def unchecked_barrier(ctx: Context) -> None:
    """With `check=False`, where the backend's own barrier runs, no rank leaves it early."""
    late_barrier(ctx)


@rule("unchecked.collective", OPERATIONS, check=False)
def unchecked(ctx: Context, name: str) -> None:
    """With `check=False`, where a backend may not assume that its peers have arrived, results are
    the same."""
    for index, nbytes in enumerate((4, 70 * KIB, MIB + 8)):
        for out in ("given", "none"):
            block = block_of(ctx, name, nbytes, "int32")
            Call(ctx, name, block, "int32", root=index % ctx.size, out=out).run()


@rule("unchecked.late", ranks=2, check=False)
def unchecked_late(ctx: Context) -> None:
    """With `check=False`, a rank that comes late to collectives still gets the right results."""
    for late in (0, ctx.last):
        if ctx.rank == late:
            ctx.wait_for("never", [ctx.next], 0.03)
        run_all(ctx)
    ctx.runner.gather()
