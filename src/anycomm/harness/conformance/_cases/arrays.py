"""Shapes, layouts and the forms of `out`. Only the `strided` cases need a kernel on a device."""

import numpy as np

from anycomm.harness.conformance._calls import REDUCING, Call, Message, block_of, run_all
from anycomm.harness.conformance._cases.collectives import KIB, MIB
from anycomm.harness.conformance._catalog import rule
from anycomm.harness.conformance._guarded import LAYOUTS
from anycomm.harness.conformance._trial import Trial
from anycomm.harness.operations import OPERATIONS

SHAPES = {"scalar": (), "empty": (0,), "empty_2d": (3, 0), "ones": (1, 1, 1), "5d": (2, 1, 3, 2, 2)}
STACKING = tuple(name for name, operation in OPERATIONS.items() if operation.stacked_output)


def with_negative_strides(t: Trial) -> None:
    t.skip_if(t.framework not in ("numpy", "cupy"), f"{t.framework} has no negative strides")


def numpy_only(t: Trial, what: str) -> Trial:
    t.skip_if(not t.on_host, f"only NumPy has {what}, and this is a device")
    return t.using("numpy")


@rule("array.shape", SHAPES)
def shapes(t: Trial, name: str) -> None:
    """0-d, empty and many-dimensional arrays work in every call, with `out` or without."""
    for out in ("given", "none"):
        run_all(t, SHAPES[name], out=out)


@rule("array.read_only")
def read_only(t: Trial) -> None:
    """An input may be read-only."""
    t = numpy_only(t, "read-only arrays")
    for name, operation in OPERATIONS.items():
        if not operation.in_place:
            call = Call(t, name)
            call.x.flags.writeable = False
            call.run()


@rule("array.host_on_device")
def host_on_device(t: Trial) -> None:
    """Host arrays work on any communicator, and their results stay on the host."""
    draw, host = t.source(), t.using("numpy")
    inputs = [draw(rank, (5, 3), "int32") for rank in t.ranks]
    t.doing("all_gather(int32[5,3]) on numpy arrays")
    host.matches(t.comm.all_gather(inputs[t.rank]), np.stack(inputs), device="cpu")
    t.doing("all_reduce(int32[5,3], 'max') on numpy arrays")
    got = t.comm.all_reduce(inputs[t.rank].copy(), "max")
    host.matches(got, np.max(inputs, axis=0), device="cpu")


@rule("array.buffer_protocol")
def buffer_protocol(t: Trial) -> None:
    """Any object with the buffer protocol is an array, and a result made for it is NumPy's."""
    draw, host = t.source(), t.using("numpy")
    inputs = [draw(rank, (9,), "uint8") for rank in t.ranks]
    t.doing("all_gather(bytes)")
    host.matches(t.comm.all_gather(inputs[t.rank].tobytes()), np.stack(inputs), device="cpu")
    t.doing("broadcast(bytearray)")
    mine = bytearray(inputs[t.rank].tobytes())
    t.comm.broadcast(mine, t.last)
    t.equal(mine, bytearray(inputs[t.last].tobytes()))


@rule("strided.layout", LAYOUTS)
def layouts(t: Trial, layout: str) -> None:
    """A view with steps, a slice of columns, a transposed view and a reversed one are read and
    written in index order, and the memory between their elements is left alone."""
    t.needs_views()
    if layout == "reversed":
        with_negative_strides(t)
    run_all(t, layouts=(layout, "contiguous"), out="none")
    run_all(t, layouts=("contiguous", layout))
    Call(t, "all_reduce", (300, 67), "int32", layouts=(layout, layout)).run()
    Call(t, "all_gather", layouts=(layout, layout)).start().finish()
    if t.size > 1:
        Message(t, 0, 1, (5, 3), "int16", layout).run()


@rule("strided.mixed", ranks=2)
def mixed_layouts(t: Trial) -> None:
    """Ranks may pass different layouts to one call."""
    t.needs_views()
    options = ("contiguous", "transposed", "stepped")
    for shift in (0, 1):
        layout = options[(t.rank + shift) % 3]
        run_all(t, layouts=(layout, layout))


@rule("strided.repeated")
def repeated(t: Trial) -> None:
    """An input may have a stride of zero."""
    t = numpy_only(t, "broadcast_to")
    draw = t.source()
    inputs = [np.broadcast_to(draw(rank, (3,), "int64"), (4, 3)) for rank in t.ranks]
    t.doing("all_gather(int64[4,3]) with a stride of zero")
    t.matches(t.comm.all_gather(inputs[t.rank]), np.stack(inputs))


@rule("out.omitted", OPERATIONS)
def omitted(t: Trial, name: str) -> None:
    """Without `out`, `all_reduce`, `reduce` and `broadcast` work in place and return `x`. Other
    results are new arrays of the framework, dtype and device of `x`, which later calls leave be."""
    first = Call(t, name, root=t.last, out="none").run()
    Call(t, name, root=t.last, out="none").run()
    Call(t, name, block_of(t, name, 300 * KIB, "int32"), "int32", out="none").run()
    t.record.doing = f"{first}, looked at after later calls"
    first.verify([first.result] if name == "sendrecv" else first.result)


@rule("out.concatenated", STACKING)
def concatenated(t: Trial, name: str) -> None:
    """`out` may have the concatenated shape that torch uses."""
    for block in ((7,), (5, 3)):
        Call(t, name, block, root=t.last, out="flat").run()


@rule("out.alias", ("all_gather", *REDUCING))
def alias(t: Trial, name: str) -> None:
    """`out` may be `x` in a reduction, the `x` of `all_gather` may be `out[rank]`, and the `out` of
    `reduce_scatter` may be `x[rank]`: on all ranks or on some."""
    t.needs_views()
    for nbytes in (12, 70 * KIB, MIB + 8):
        block = block_of(t, name, nbytes, "int32")
        Call(t, name, block, "int32", root=t.last, out="alias").run()
        Call(t, name, block, "int32", out="given" if t.rank % 2 else "alias").run()
    Call(t, name, (67,), "int32", "max", out="alias").start().finish()
