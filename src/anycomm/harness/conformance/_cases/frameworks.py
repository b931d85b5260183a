"""Each framework's arrays, and several frameworks in one job."""

import numpy as np

from anycomm import _arrays
from anycomm.harness.conformance._calls import Call, Message, run_all
from anycomm.harness.conformance._cases import objects
from anycomm.harness.conformance._catalog import rule
from anycomm.harness.conformance._trial import Trial


def _others(t: Trial) -> list[Trial]:
    """A trial for each framework that the run covers and that can be used."""
    return [t.using(name) for name in t.frameworks if not t.load(name)]


@rule("framework.calls", per_framework=True)
def calls(t: Trial, framework: str) -> None:
    """Every call takes the framework's arrays, 0-d and empty ones too, and answers in kind."""
    t = t.using(framework)
    run_all(t)
    run_all(t, out="none")
    for block in ((), (0, 2)):
        for name in ("all_gather", "all_reduce", "sendrecv"):
            Call(t, name, block, out="none").run()
    Call(t, "all_reduce", (70_001,), out="none").start().finish()
    objects.gather_uneven(t, objects.UNEVEN["dimensions"])
    objects.swap_uneven(t, objects.UNEVEN["some_empty"])
    if t.size > 1:
        Message(t, 0, 1, (5, 3), "float32").run()


@rule("framework.dtypes", per_framework=True)
def dtypes(t: Trial, framework: str) -> None:
    """Every dtype that the framework has is gathered and summed as that dtype."""
    t = t.using(framework)
    for dtype in t.dtypes:
        Call(t, "all_gather", (7,), dtype, out="none").run()
        Call(t, "all_reduce", (7,), dtype, out="none").run()


@rule("framework.autograd", per_framework=True)
def autograd(t: Trial, framework: str) -> None:
    """An array that requires a gradient can be read and written, a new result requires none, and a
    write raises the version counter, where the framework has one."""
    t = t.using(framework)
    adapter, draw = _arrays.adapter_named(framework), t.source()
    inputs = [draw(rank, (6,), "float32", "max") for rank in t.ranks]
    x = _arrays.from_numpy(inputs[t.rank], framework, t.comm.device)
    adapter.require_grad(x)
    t.doing(f"all_gather(float32[6]) on a {framework} array that requires a gradient")
    got = t.comm.all_gather(x)
    t.matches(got, np.stack(inputs))
    t.require(not adapter.requires_grad(got), "the result requires a gradient")
    counter = next((name for name in ("_version", "inplace_version") if hasattr(x, name)), None)
    before = getattr(x, counter) if counter else None
    t.doing(f"all_reduce(float32[6], 'max') on a {framework} array that requires a gradient")
    t.matches(t.comm.all_reduce(x, "max"), np.max(inputs, axis=0))
    if counter and t.size > 1:
        t.require(getattr(x, counter) > before, f"`{counter}` didn't rise with the write")


@rule("framework.objects", per_framework=True)
def in_objects(t: Trial, framework: str) -> None:
    """The framework's arrays travel inside objects. `arrays=` rebuilds them in NumPy or another
    framework, in every call that receives objects."""
    sender = t.using(framework)
    objects.deliver_arrays(sender, "all_gather_object")
    for call in objects.CALLS:
        objects.deliver_arrays(sender, call, t.using("numpy"))
    for receiver in _others(t):
        objects.deliver_arrays(sender, "broadcast_object", receiver)


@rule("framework.mixed", ranks=2)
def mixed(t: Trial) -> None:
    """The ranks of one call may each use a different framework, with bfloat16 too."""
    trials = _others(t)
    t.skip_if(len(trials) < 2, "needs two array frameworks")
    for shift in range(len(trials)):
        mine = trials[(t.rank + shift) % len(trials)]
        shared = all("bfloat16" in trial.dtypes for trial in trials)
        run_all(mine, dtype="bfloat16" if shared and shift % 2 == 0 else "float32", out="none")
        objects.gather_uneven(mine, objects.UNEVEN["lengths"])
        Message(mine, 0, 1, (5, 3), "int64").run()


@rule("device.stream", per_framework=True)
def stream(t: Trial, framework: str) -> None:
    """On a device, calls follow the work before them on the framework's current stream, and work
    after them follows the call, on a stream other than the default too."""
    t.skip_if(t.on_host, "host memory has no streams")
    t = t.using(framework)
    adapter, device = _arrays.adapter_named(framework), t.comm.device
    with adapter.using(device, adapter.new_stream(device)):
        run_all(t, (20_001,))
        for name in ("all_gather", "all_reduce", "sendrecv"):
            Call(t, name, (20_001,), out="none").start().finish()
    Call(t, "all_reduce").run()


@rule("strided.framework", per_framework=True)
def strided(t: Trial, framework: str) -> None:
    """The framework's own views are read and written by their values, a lazy conjugate too."""
    t = t.using(framework)
    t.needs_views()
    for layout in ("stepped", "transposed"):
        for name in ("all_gather", "all_reduce", "broadcast", "sendrecv"):
            Call(t, name, layouts=(layout, layout), out="none" if "all" in name else "given").run()
        Call(t, "all_to_all", layouts=(layout, layout)).run()
    if "complex64" in t.dtypes and hasattr(t.array(), "conj"):
        draw = t.source()
        inputs = [draw(rank, (6,), "complex64", "sum") for rank in t.ranks]
        x = _arrays.from_numpy(inputs[t.rank], framework, t.comm.device).conj()
        t.doing(f"all_gather(complex64[6]) on a conjugated {framework} array")
        t.matches(t.comm.all_gather(x), np.stack(inputs).conj())
