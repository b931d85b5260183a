"""What is compared. Each function runs on both ranks, and yields its rows."""

import asyncio
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from mpi4py import MPI

import anycomm
from _containers.models import Arrays, fill, gpt2, gradients, holds, in_framework

Action = Callable[[], object]
WORLD = MPI.COMM_WORLD
FRAMEWORKS = ("numpy", "torch")


class Row(NamedTuple):
    name: str
    peer: str
    ours: Action
    theirs: list[Action]
    """The peer's ways, of which the fastest counts."""
    check: Callable[[Action], bool]
    target: float | None = None
    """The least speed-up."""
    most_mib: float | None = None
    """The most extra memory."""


def extra_mib(action: Action) -> float:
    """How far the process's resident memory rises during the action, at its peak."""

    def kib(field: str) -> int:
        found = re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())
        assert found
        return int(found[1])

    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = kib("VmRSS")
    action()
    return (kib("VmHWM") - before) / 1024


def _gives(views: Arrays, factor: float, results: Arrays | None = None) -> Callable[[Action], bool]:
    """A check: with rank r's leaves at r + 1 times their number, the action leaves this factor."""

    def check(action: Action) -> bool:
        fill(results or views, 0)
        fill(views, WORLD.rank + 1)
        action()
        right = holds(results or views, factor)
        fill(views, 0)  # so that repeated sums stay finite
        return right

    return check


def _each(call: Callable[[Any], object], arrays: dict[str, Any]) -> Action:
    leaves = list(arrays.values())

    def action() -> None:
        for leaf in leaves:
            call(leaf)

    return action


def _each_allreduce(views: Arrays) -> Action:
    leaves, allreduce, in_place = list(views.values()), WORLD.Allreduce, MPI.IN_PLACE

    def action() -> None:
        for leaf in leaves:
            allreduce(in_place, leaf)

    return action


def _flattened(
    call: Callable[[Any], object], views: Arrays, results: Arrays | None = None
) -> Action:
    """Concatenate, call, copy back. The flat buffer and its slices are made beforehand."""
    leaves = list(views.values())
    flat = np.concatenate(leaves)
    parts = np.split(flat, np.cumsum([leaf.size for leaf in leaves])[:-1])
    pairs = list(zip((results or views).values(), parts, strict=True))

    def action() -> None:
        np.concatenate(leaves, out=flat)
        call(flat)
        for leaf, part in pairs:
            leaf[...] = part

    return action


_allreduce = partial(WORLD.Allreduce, MPI.IN_PLACE)


def _flattened_by_torch(x: dict[str, Any]) -> Action:
    import torch

    leaves = list(x.values())
    flat = torch.cat(leaves)
    parts, view = flat.split([len(leaf) for leaf in leaves]), flat.numpy()

    def action() -> None:
        torch.cat(leaves, out=flat)
        _allreduce(view)
        torch._foreach_copy_(leaves, parts)

    return action


def small_tensors(comms: dict[str, Any]) -> Iterator[Row]:
    """mpi4py is quickest on NumPy views of torch's tensors that are made beforehand. That needs the
    same tensors at every call, and leaves autograd unaware of the write, so both ways have rows."""
    for framework in FRAMEWORKS:
        x, views = in_framework(gradients(300, 64, 4096), framework)
        name, ours = f"shm all_reduce, 300 {framework}", partial(comms["shm"].all_reduce, x)
        each, whole, check = _each_allreduce(views), _flattened(_allreduce, views), _gives(views, 3)
        if framework == "torch":
            yield Row(name, "mpi4py, a call on each view", ours, [each], check, 3)
            yield Row(name, "mpi4py, views concatenated", ours, [whole], check, 1.5)
            each = _each(lambda leaf: _allreduce(leaf.numpy()), x)
            whole = _flattened_by_torch(x)
        yield Row(name, "mpi4py, a call each", ours, [each], check, 3)
        yield Row(name, "mpi4py, concatenated", ours, [whole], check, 1.5)


def state_dict(comms: dict[str, Any]) -> Iterator[Row]:
    for framework in FRAMEWORKS:
        x, views = in_framework(gpt2(), framework)
        length = sum(view.size for view in views.values())
        flat, flat_views = in_framework({"flat": np.empty(length, np.float32)}, framework)
        fill(views, 0), fill(flat_views, 0)
        x["lm_head.weight"] = x["wte"][:]  # tied, as in the model's own state dict
        views = {name: view for name, view in views.items() if name != "lm_head.weight"}
        for backend in ("shm", "mpi"):
            ours, theirs = (partial(comms[backend].broadcast, it) for it in (x, flat["flat"]))
            checks = {ours: _gives(views, 1), theirs: _gives(flat_views, 1)}
            name = f"{backend} broadcast, GPT-2 {framework}"
            check = lambda action, checks=checks: checks[action](action)  # noqa: E731
            yield Row(name, "one flat buffer", ours, [theirs], check, 1 / 1.15, 64)


def on_gloo(comms: dict[str, Any]) -> Iterator[Row]:
    import torch.distributed as dist

    x, views = in_framework(gradients(300, 64, 4096), "torch")
    ours, theirs = partial(comms["torch-gloo"].all_reduce, x), _each(dist.all_reduce, x)
    name = "torch-gloo all_reduce, 300 torch"
    yield Row(name, "torch.distributed, a call each", ours, [theirs], _gives(views, 3), 20)


def other_forms(comms: dict[str, Any]) -> Iterator[Row]:
    """Each against the faster of a call for each leaf and one on their concatenation."""
    rank, peer = WORLD.rank, "mpi4py, the faster way"
    shapes = [(3, 8, 8), (30, 64, 4096), (300, 64, 4096), (3000, 64, 4096), (100, 16384, 1 << 20)]
    for backend in ("shm", "mpi"):
        comm = comms[backend]
        for count, least, most in shapes:
            x, out = gradients(count, least, most), gradients(count, least, most)
            what = f"{count} of {least}-{most} B"
            ways = [_each_allreduce(x), _flattened(_allreduce, x)]
            ours, check = partial(comm.all_reduce, x), _gives(x, 3)
            yield Row(f"{backend} all_reduce, {what}", peer, ours, ways, check)
            ways = [_each(WORLD.Bcast, x), _flattened(WORLD.Bcast, x)]
            ours, check = partial(comm.broadcast, x), _gives(x, 1)
            yield Row(f"{backend} broadcast, {what}", peer, ours, ways, check)
            if count != 300:
                continue
            move = partial(WORLD.Recv, source=0) if rank else partial(WORLD.Send, dest=1)
            ours = partial(comm.recv, x, 0) if rank else partial(comm.send, x, 1)
            yield Row(f"{backend} send, {what}", peer, ours, [_flattened(move, x)], check)
            ours = lambda comm=comm, x=x: comm.all_reduce(x, async_op=True).wait()  # noqa: E731
            ways = [_flattened(lambda flat: WORLD.Iallreduce(MPI.IN_PLACE, flat).Wait(), x)]
            yield Row(f"{backend} async all_reduce, {what}", peer, ours, ways, _gives(x, 3))
            ours, ways = partial(comm.all_reduce, x, out=out), [_flattened(_allreduce, x, out)]
            yield Row(f"{backend} all_reduce to out, {what}", peer, ours, ways, _gives(x, 3, out))


def in_jax(comms: dict[str, Any]) -> Iterator[Row]:
    """Both sides make new arrays, which takes most of their time."""
    import jax

    views = gradients(300, 64, 4096)
    fill(views, WORLD.rank + 1)
    x = {name: jax.numpy.array(view) for name, view in views.items()}
    ends = np.cumsum([view.size for view in views.values()])[:-1]

    def theirs() -> dict[str, Any]:
        flat = np.concatenate([np.asarray(leaf) for leaf in x.values()])
        _allreduce(flat)
        return dict(zip(x, jax.device_put(np.split(flat, ends)), strict=True))

    def check(action: Any) -> bool:
        return holds({name: np.asarray(leaf) for name, leaf in action().items()}, 3)

    ours = partial(comms["shm"].all_reduce, x)
    yield Row("shm all_reduce, 300 jax", "mpi4py, concatenated", ours, [theirs], check)


def first_ready(comms: dict[str, Any]) -> Iterator[Row]:
    """A request and its reply, of 8 B each. Rank 0 serves, and doesn't say whom it waits for."""
    x, status, loop = np.zeros(2, np.float32), MPI.Status(), asyncio.new_event_loop()
    check = _gives({"x": x}, 2)

    def probed(comm: Any) -> None:
        source = comm.probe()
        comm.send(comm.recv(x, source), source)

    def waited(comm: Any) -> None:
        anycomm.wait_any([comm.irecv(x, 1)])
        comm.send(x, 1)

    async def awaited(comm: Any) -> None:
        comm.send(await comm.irecv(x, 1), 1)

    def mpi_probed() -> None:
        WORLD.Probe(status=status)
        WORLD.Recv(x, status.source)
        WORLD.Send(x, status.source)

    def mpi_waited() -> None:
        MPI.Request.Waitany([WORLD.Irecv(x, 1)])
        WORLD.Send(x, 1)

    async def mpi_awaited() -> None:
        await asyncio.to_thread(WORLD.Recv, x, 1)
        WORLD.Send(x, 1)

    forms = [
        ("probe", "mpi4py, Probe", probed, mpi_probed),
        ("wait_any", "mpi4py, Waitany", waited, mpi_waited),
        (
            "await",
            "mpi4py, in a thread",
            lambda comm: loop.run_until_complete(awaited(comm)),
            lambda: loop.run_until_complete(mpi_awaited()),
        ),
    ]
    for backend in ("shm", "mpi"):
        for name, peer, serve, theirs in forms:
            if WORLD.rank:
                serve = lambda comm: (comm.send(x, 0), comm.recv(x, 0))  # noqa: E731
                theirs = lambda: (WORLD.Send(x, 0), WORLD.Recv(x, 0))  # noqa: E731
            ours = partial(serve, comms[backend])
            yield Row(f"{backend} {name}, round trip", peer, ours, [theirs], check)
    loop.close()


GROUPS = {
    "small": small_tensors,
    "model": state_dict,
    "gloo": on_gloo,
    "forms": other_forms,
    "first": first_ready,
    "jax": in_jax,
}
