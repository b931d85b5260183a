"""Shapes, layouts and the forms of `out`. Only the `strided` cases need a kernel on a device."""

import mmap

import numpy as np

from anycomm.harness.conformance._calls import REDUCING, Call, Message, block_of, run_all
from anycomm.harness.conformance._cases.collectives import KIB, MIB, segmented
from anycomm.harness.conformance._catalog import rule
from anycomm.harness.conformance._context import Context
from anycomm.harness.conformance._guarded import LAYOUTS
from anycomm.harness.operations import OPERATIONS

SHAPES = {"scalar": (), "empty": (0,), "empty_2d": (3, 0), "ones": (1, 1, 1), "5d": (2, 1, 3, 2, 2)}
STACKING = tuple(name for name, operation in OPERATIONS.items() if operation.stacked_output)


def with_negative_strides(ctx: Context) -> None:
    ctx.skip_if(ctx.framework not in ("numpy", "cupy"), f"{ctx.framework} has no negative strides")


def numpy_only(ctx: Context, what: str) -> Context:
    ctx.skip_if(not ctx.on_host, f"only NumPy has {what}, and this is a device")
    return ctx.with_framework("numpy")


@rule("array.shape", SHAPES)
def shapes(ctx: Context, name: str) -> None:
    """0-d, empty and many-dimensional arrays work in every call, with `out` or without."""
    for out in ("given", "none"):
        run_all(ctx, SHAPES[name], out=out)


@rule("array.read_only")
def read_only(ctx: Context) -> None:
    """An input may be read-only."""
    ctx = numpy_only(ctx, "read-only arrays")
    for name, operation in OPERATIONS.items():
        if not operation.in_place:
            call = Call(ctx, name)
            call.x.flags.writeable = False
            call.run()


@rule("array.protected")
def protected(ctx: Context) -> None:
    """An input may lie in pages that can't be written, even with the values that they hold."""
    comm, host = ctx.comm, ctx.with_framework("numpy")
    for count in (4, 70 * KIB):
        out = np.ones((ctx.size, count), "float32")
        pages = mmap.mmap(-1, out.nbytes, prot=mmap.PROT_READ)
        x = np.frombuffer(pages, "float32").reshape(out.shape)
        ctx.step(f"calls that read float32[{ctx.size},{count}] from protected pages")
        results = [
            comm.broadcast(x if ctx.rank == 0 else out.copy()),
            comm.all_reduce(x, out=out.copy()),
            comm.reduce(x, out=out.copy()),
            comm.reduce_scatter(x),
            comm.all_gather(x[0]),
            comm.gather(x[0]),
            comm.scatter(x, out=out[0].copy()),
            comm.all_to_all(x),
            *comm.exchange([(x, ctx.next)], [(out, ctx.previous)]),
        ]
        for got in results:
            if got is not None:
                host.expect_array(got, np.zeros_like(got), device="cpu")


@rule("array.host_on_device")
def host_on_device(ctx: Context) -> None:
    """Host arrays work on any communicator, and their results stay on the host."""
    draw, host = ctx.new_data(), ctx.with_framework("numpy")
    inputs = [draw(rank, (5, 3), "int32") for rank in ctx.ranks]
    ctx.step("all_gather(int32[5,3]) on numpy arrays")
    host.expect_array(ctx.comm.all_gather(inputs[ctx.rank]), np.stack(inputs), device="cpu")
    ctx.step("all_reduce(int32[5,3], 'max') on numpy arrays")
    got = ctx.comm.all_reduce(inputs[ctx.rank].copy(), "max")
    host.expect_array(got, np.max(inputs, axis=0), device="cpu")


@rule("array.buffer_protocol")
def buffer_protocol(ctx: Context) -> None:
    """Any object with the buffer protocol is an array, and a result made for it is NumPy's."""
    draw, host = ctx.new_data(), ctx.with_framework("numpy")
    inputs = [draw(rank, (9,), "uint8") for rank in ctx.ranks]
    ctx.step("all_gather(bytes)")
    host.expect_array(
        ctx.comm.all_gather(inputs[ctx.rank].tobytes()), np.stack(inputs), device="cpu"
    )
    ctx.step("broadcast(bytearray)")
    mine = bytearray(inputs[ctx.rank].tobytes())
    ctx.comm.broadcast(mine, ctx.last)
    ctx.expect_equal(mine, bytearray(inputs[ctx.last].tobytes()))


@rule("strided.layout", LAYOUTS)
def layouts(ctx: Context, layout: str) -> None:
    """A view with steps, a slice of columns, a transposed view and a reversed one are read and
    written in index order, and the memory between their elements is left alone."""
    ctx.needs_views()
    if layout == "reversed":
        with_negative_strides(ctx)
    run_all(ctx, layouts=(layout, "contiguous"), out="none")
    run_all(ctx, layouts=("contiguous", layout))
    Call(ctx, "all_reduce", (300, 67), "int32", layouts=(layout, layout)).run()
    Call(ctx, "all_gather", layouts=(layout, layout)).start().finish()
    if ctx.size > 1:
        Message(ctx, 0, 1, (5, 3), "int16", layout).run()


@rule("strided.mixed", ranks=2)
def mixed_layouts(ctx: Context) -> None:
    """Ranks may pass different layouts to one call."""
    ctx.needs_views()
    options = ("contiguous", "transposed", "stepped")
    for shift in (0, 1):
        layout = options[(ctx.rank + shift) % 3]
        run_all(ctx, layouts=(layout, layout))


@rule("strided.repeated")
def repeated(ctx: Context) -> None:
    """An input may have a stride of zero."""
    ctx = numpy_only(ctx, "broadcast_to")
    draw = ctx.new_data()
    inputs = [np.broadcast_to(draw(rank, (3,), "int64"), (4, 3)) for rank in ctx.ranks]
    ctx.step("all_gather(int64[4,3]) with a stride of zero")
    ctx.expect_array(ctx.comm.all_gather(inputs[ctx.rank]), np.stack(inputs))


@rule("out.omitted", OPERATIONS)
def omitted(ctx: Context, name: str) -> None:
    """Without `out`, `all_reduce`, `reduce` and `broadcast` work in place and return `x`. Other
    results are new arrays of the framework, dtype and device of `x`, which later calls leave be."""
    first = Call(ctx, name, root=ctx.last, out="none").run()
    Call(ctx, name, root=ctx.last, out="none").run()
    Call(ctx, name, block_of(ctx, name, 300 * KIB, "int32"), "int32", out="none").run()
    ctx.state.step = f"{first}, looked at after later calls"
    first.verify([first.result] if name == "sendrecv" else first.result)


@rule("out.concatenated", STACKING)
def concatenated(ctx: Context, name: str) -> None:
    """`out` may have the concatenated shape that torch uses."""
    for block in ((7,), (5, 3)):
        Call(ctx, name, block, root=ctx.last, out="flat").run()


@rule("out.alias", ("all_gather", *REDUCING))
def alias(ctx: Context, name: str) -> None:
    """`out` may be `x` in a reduction, the `x` of `all_gather` may be `out[rank]`, and the `out` of
    `reduce_scatter` may be `x[rank]`: on all ranks or on some."""
    ctx.needs_views()
    for nbytes in (12, 70 * KIB, MIB + 8, *segmented(ctx)):
        block = block_of(ctx, name, nbytes, "int32")
        Call(ctx, name, block, "int32", root=ctx.last, out="alias").run()
        Call(ctx, name, block, "int32", out="given" if ctx.rank % 2 else "alias").run()
    Call(ctx, name, (67,), "int32", "max", out="alias").start().finish()
