"""Adopts torch's process groups, and the objects that stand for one."""

import sys
import time
from typing import Any

import torch
import torch.distributed as dist

from anycomm.plugin import Adoption


def adoption(obj: object) -> Adoption | None:
    accelerate = sys.modules.get("accelerate")
    if accelerate and isinstance(obj, accelerate.Accelerator | accelerate.PartialState):
        return _accelerator(obj)
    group = getattr(obj, "world_pg", obj)
    if isinstance(group, dist.ProcessGroup):
        return _group(group, None)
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
    return _group(dist.group.WORLD, device)


def _gpu(device: Any) -> str:
    index = None if device is None else device.index
    return f"cuda:{torch.cuda.current_device() if index is None else index}"


def _group(group: Any, wanted: Any) -> Adoption:
    kinds = [device.type for device in group._device_types] or ["cpu"]
    on_gpu = (
        "cuda" in kinds
        and group._get_backend(torch.device("cuda")).name().startswith("nccl")
        and (wanted is None or wanted.type == "cuda" or "cpu" not in kinds)
    )
    gpu = _gpu(group.bound_device_id or wanted) if on_gpu else None
    place = "cpu" if "cpu" in kinds else gpu or kinds[0]

    def all_gather(data: bytes) -> list[bytes]:
        mine = torch.tensor(list(data), dtype=torch.uint8, device=place)
        parts = [torch.empty_like(mine) for _ in range(group.size())]
        work = dist.all_gather(parts, mine, group, async_op=True)
        while not work.is_completed():  # `wait` ignores Ctrl-C
            time.sleep(0.002)
        work.wait()
        return [part.cpu().numpy().tobytes() for part in parts]

    if communicator := getattr(group, "communicator", None):  # a group of our own backend
        backend = communicator.backend
    else:
        backend = "torch-nccl" if on_gpu else "torch-gloo"
    return Adoption(group.rank(), group.size(), backend, gpu, all_gather)
