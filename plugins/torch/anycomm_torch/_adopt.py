"""Adopts torch's process groups, and the objects that stand for one."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from anycomm.plugin import Adoption, LibraryGroup


def adoption(obj: object) -> Adoption | None:
    accelerate = sys.modules.get("accelerate")
    if accelerate and isinstance(obj, accelerate.Accelerator | accelerate.PartialState):
        return _accelerator(obj)
    group = getattr(obj, "world_pg", obj)
    if isinstance(group, dist.ProcessGroup):
        if hasattr(obj, "world_pg"):
            return _group(group, None, "world_pg", partial(_attributes, obj))
        name = "WORLD" if group == dist.group.WORLD else repr(group.group_name)
        return _group(group, None, name, dict)
    if type(group) is int and group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError("this rank is not in that torch group; only its members can adopt it")
    return None


def _accelerator(accelerator: Any) -> Adoption:
    device = accelerator.device
    if accelerator.num_processes == 1:
        gpu = _gpu(device) if device.type == "cuda" else None
        return Adoption(0, 1, "torch-nccl" if gpu else "torch-gloo", gpu, lambda data: [data])
    if not dist.is_initialized():
        raise ValueError(
            "this Accelerator has no torch process group; adopt it before end_training(), "
            "or use anycomm.init()"
        )

    def meshes() -> dict[str, object]:
        state = getattr(accelerator, "state", None)
        return {name: getattr(state, name, None) for name in ("device_mesh", "ds_device_mesh")}

    return _group(dist.group.WORLD, device, "WORLD", meshes)


def _gpu(device: Any) -> str:
    index = None if device is None else device.index
    return f"cuda:{torch.cuda.current_device() if index is None else index}"


def _places(group: Any, wanted: Any) -> tuple[list[str], str | None]:
    """The devices on which the group's libraries work, the host first, and its GPU for NCCL."""
    kinds = [device.type for device in group._device_types] or ["cpu"]
    on_gpu = (
        "cuda" in kinds
        and group._get_backend(torch.device("cuda")).name().startswith("nccl")
        and (wanted is None or wanted.type == "cuda" or "cpu" not in kinds)
    )
    gpu = _gpu(group.bound_device_id or wanted) if on_gpu else None
    return ["cpu"] * ("cpu" in kinds) + ([gpu] if gpu else []) or kinds[:1], gpu


def _own_backend(group: Any) -> str | None:
    """What the group runs on, if anycomm is its backend for the CPU."""
    cpu = torch.device("cpu")
    calls = getattr(group._get_backend(cpu), "calls", None) if cpu in group._device_types else None
    return None if calls is None else str(calls.communicator.backend)


def _on(place: str) -> contextlib.AbstractContextManager[object]:
    """Each thread has a current GPU of its own, which starts as the first."""
    return torch.cuda.device(place) if place.startswith("cuda") else contextlib.nullcontext()


def _finish(work: Any) -> None:
    while not work.is_completed():  # `wait` ignores Ctrl-C
        time.sleep(0.002)
    work.wait()


def _all_gather(group: Any, place: str, data: bytes) -> list[bytes]:
    with _on(place):
        mine = torch.tensor(list(data), dtype=torch.uint8, device=place)
        parts = [torch.empty_like(mine) for _ in range(group.size())]
        _finish(dist.all_gather(parts, mine, group, async_op=True))
        return [part.cpu().numpy().tobytes() for part in parts]


def _barrier(group: Any, place: str) -> None:
    """`dist.barrier` would choose the device itself, and so only one of a group's libraries."""
    options = dist.BarrierOptions()
    options.device = device = torch.device(place)
    options.device_ids = [] if device.index is None else [device.index]
    with _on(place):
        _finish(group.barrier(opts=options))


def _group(
    group: Any, wanted: Any, name: str, holdings: Callable[[], Mapping[str, object]]
) -> Adoption:
    """`holdings` gives what may be or hold further groups, by name."""
    places, gpu = _places(group, wanted)
    backend = "torch-nccl" if gpu else _own_backend(group) or "torch-gloo"

    def groups() -> list[LibraryGroup]:
        members = [(group, name, list(range(group.size()))), *_subgroups(group, holdings())]
        return [each for member in members for each in _on_each_device(*member, wanted)]

    all_gather = partial(_all_gather, group, places[0])
    return Adoption(group.rank(), group.size(), backend, gpu, all_gather, groups)


def _on_each_device(group: Any, name: str, ranks: list[int], wanted: Any) -> Iterator[LibraryGroup]:
    places, _ = _places(group, wanted)
    for place in places:
        label = name if len(places) == 1 else f"{name} (on {place.partition(':')[0]})"
        calls = partial(_all_gather, group, place), partial(_barrier, group, place)
        yield LibraryGroup(label, ranks, *calls)


def _subgroups(world: Any, holdings: Mapping[str, object]) -> Iterator[tuple[Any, str, list[int]]]:
    """Each other group that is held, with its shortest name and its members' ranks in `world`.

    One with members outside `world` is left out, as they don't take part.
    """
    named = sorted(_named_groups(holdings), key=lambda pair: len(pair[0]), reverse=True)
    names = {group: name for name, group in named if group is not world}
    if not names:
        return
    in_world = {rank: at for at, rank in enumerate(_global_ranks(world, "world_pg"))}
    for group in sorted(names, key=lambda group: group.group_name):  # equal on all its members
        ranks = _global_ranks(group, names[group])
        if all(rank in in_world for rank in ranks):
            yield group, names[group], [in_world[rank] for rank in ranks]


def _global_ranks(group: Any, name: str) -> list[int]:
    try:
        return list(dist.get_process_group_ranks(group))
    except KeyError:
        raise ValueError(f"the torch group {name} has been destroyed") from None


def _named_groups(holdings: Mapping[str, object]) -> Iterator[tuple[str, Any]]:
    for name, value in holdings.items():
        items = enumerate(value) if isinstance(value, list | tuple) else ()
        inner = value.items() if isinstance(value, dict) else items
        for key, held in [(None, value), *inner]:
            label = name if held is value else f"{name}[{key!r:.40}]"
            if isinstance(held, dist.ProcessGroup):
                yield label, held
            elif isinstance(held, DeviceMesh):
                yield from _mesh_groups(label, held)


def _mesh_groups(name: str, mesh: Any) -> Iterator[tuple[str, Any]]:
    """Those along each dimension, and along each that was made by flattening others."""
    if mesh.get_coordinate() is not None:
        for dimension in mesh.mesh_dim_names or range(mesh.ndim):
            yield f"{name}[{dimension!r}]", mesh.get_group(dimension)
        for dimension, flat in getattr(mesh, "_flatten_mapping", {}).items():
            yield f"{name}[{dimension!r}]", flat.get_group()


def _attributes(context: object) -> dict[str, object]:
    """A property may do anything, so it is read only if its name says that it is a group."""
    return {
        name: getattr(context, name, None)
        for name in dir(context)
        if name.endswith(("_pg", "_group"))
        or not isinstance(getattr(type(context), name, None), property | cached_property)
    }
