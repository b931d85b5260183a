"""Each framework's arrays, and several frameworks in one job."""

from functools import partial

import numpy as np

from anycomm import _arrays
from anycomm.harness.conformance._calls import Call, Message, run_all
from anycomm.harness.conformance._cases import objects
from anycomm.harness.conformance._catalog import rule
from anycomm.harness.conformance._context import Context
from anycomm.harness.conformance._nests import NestedCall


@rule("framework.calls", per_framework=True)
def calls(ctx: Context, framework: str) -> None:
    """Every call takes the framework's arrays, 0-d and empty ones too, and answers in kind. An
    immutable array is left as it was, and a new one takes its place in the result."""
    ctx = ctx.with_framework(framework)
    run_all(ctx)
    run_all(ctx, out="none")
    for block in ((), (0, 2)):
        for name in ("all_gather", "all_reduce", "sendrecv"):
            Call(ctx, name, block, out="none").run()
    Call(ctx, "all_reduce", (70_001,), out="none").start().finish()
    objects.all_gather_uneven(ctx, objects.UNEVEN["dimensions"])
    objects.all_to_all_uneven(ctx, objects.UNEVEN["some_empty"])
    if ctx.size > 1:
        Message(ctx, 0, 1, (5, 3), "float32").run()


@rule("framework.dtypes", per_framework=True)
def dtypes(ctx: Context, framework: str) -> None:
    """Every dtype that the framework has is gathered and summed as that dtype."""
    ctx = ctx.with_framework(framework)
    for dtype in ctx.dtypes:
        Call(ctx, "all_gather", (7,), dtype, out="none").run()
        Call(ctx, "all_reduce", (7,), dtype, out="none").run()


@rule("framework.float8", per_framework=True)
def float8(ctx: Context, framework: str) -> None:
    """Every float8 dtype that the framework has is moved bit for bit: alone, in a container and in
    an object. Reducing one raises `ValueError`."""
    ctx = ctx.with_framework(framework)
    for index, dtype in enumerate(ctx.float8_dtypes):
        for name in ("all_gather", "broadcast", "all_to_all", "sendrecv"):
            Call(ctx, name, (67,), dtype, out="none").run()
        blocks = {"small": (3,), "large": (70_001 if index else 1 << 20,)}
        nest = NestedCall(ctx, "all_gather", out="none")
        nest.run({key: nest.array(block, dtype) for key, block in blocks.items()})
        for length in (5, 40_001):
            sent = ctx.new_data()(ctx.last, (length,), dtype)
            x = _arrays.from_numpy(sent, framework, ctx.comm.device)
            ctx.step(f"broadcast_object([{dtype}[{length}]]) of a {framework} array")
            ctx.expect_array(ctx.comm.broadcast_object([x], ctx.last)[0], sent)
        ctx.expect_raises(ValueError, f"all_reduce({dtype})", partial(ctx.comm.all_reduce, x))


@rule("framework.autograd", per_framework=True)
def autograd(ctx: Context, framework: str) -> None:
    """An array that requires a gradient can be read and written, a new result requires none, and a
    write raises the version counter, where the framework has one."""
    ctx = ctx.with_framework(framework)
    adapter, draw = _arrays.adapter_named(framework), ctx.new_data()
    inputs = [draw(rank, (6,), "float32", "max") for rank in ctx.ranks]
    x = _arrays.from_numpy(inputs[ctx.rank], framework, ctx.comm.device)
    adapter.require_grad(x)
    ctx.step(f"all_gather(float32[6]) on a {framework} array that requires a gradient")
    got = ctx.comm.all_gather(x)
    ctx.expect_array(got, np.stack(inputs))
    ctx.expect(not adapter.requires_grad(got), "the result requires a gradient")
    counter = next((name for name in ("_version", "inplace_version") if hasattr(x, name)), None)
    before = getattr(x, counter) if counter else None
    ctx.step(f"all_reduce(float32[6], 'max') on a {framework} array that requires a gradient")
    ctx.expect_array(ctx.comm.all_reduce(x, "max"), np.max(inputs, axis=0))
    if counter and ctx.size > 1:
        ctx.expect(getattr(x, counter) > before, f"`{counter}` didn't rise with the write")


@rule("framework.objects", per_framework=True)
def in_objects(ctx: Context, framework: str) -> None:
    """The framework's arrays travel inside objects. `arrays=` rebuilds them in NumPy or another
    framework, in every call that receives objects."""
    sender = ctx.with_framework(framework)
    objects.deliver_arrays(sender, "all_gather_object")
    for call in objects.CALLS:
        objects.deliver_arrays(sender, call, ctx.with_framework("numpy"))
    for receiver in ctx.with_each_framework():
        objects.deliver_arrays(sender, "broadcast_object", receiver)


@rule("framework.mixed", ranks=2)
def mixed(ctx: Context) -> None:
    """The ranks of one call may each use a different framework, with bfloat16 too."""
    contexts = ctx.with_each_framework()
    ctx.skip_if(len(contexts) < 2, "needs two array frameworks")
    for shift in range(len(contexts)):
        mine = contexts[(ctx.rank + shift) % len(contexts)]
        shared = all("bfloat16" in context.dtypes for context in contexts)
        run_all(mine, dtype="bfloat16" if shared and shift % 2 == 0 else "float32", out="none")
        objects.all_gather_uneven(mine, objects.UNEVEN["lengths"])
        Message(mine, 0, 1, (5, 3), "int32").run()


@rule("device.stream", per_framework=True, device=True)
def stream(ctx: Context, framework: str) -> None:
    """On a device, calls follow the work before them on the framework's current stream, and work
    after them follows the call, on a stream other than the default too."""
    ctx = ctx.with_framework(framework)
    adapter, device = _arrays.adapter_named(framework), ctx.comm.device
    with adapter.using(device, adapter.new_stream(device)):
        run_all(ctx, (20_001,))
        for name in ("all_gather", "all_reduce", "sendrecv"):
            Call(ctx, name, (20_001,), out="none").start().finish()
    Call(ctx, "all_reduce").run()


@rule("strided.framework", per_framework=True)
def strided(ctx: Context, framework: str) -> None:
    """The framework's own views are read and written by their values, a lazy conjugate too."""
    ctx = ctx.with_framework(framework)
    ctx.needs_views()
    for layout in ("stepped", "transposed"):
        for name in ("all_gather", "all_reduce", "broadcast", "sendrecv"):
            Call(
                ctx, name, layouts=(layout, layout), out="none" if "all" in name else "given"
            ).run()
        Call(ctx, "all_to_all", layouts=(layout, layout)).run()
    if "complex64" in ctx.dtypes and hasattr(ctx.array(), "conj"):
        draw = ctx.new_data()
        inputs = [draw(rank, (6,), "complex64", "sum") for rank in ctx.ranks]
        x = _arrays.from_numpy(inputs[ctx.rank], framework, ctx.comm.device).conj()
        ctx.step(f"all_gather(complex64[6]) on a conjugated {framework} array")
        ctx.expect_array(ctx.comm.all_gather(x), np.stack(inputs).conj())
