"""Chooses and binds each rank's device."""

import json
import os
import sys
import zlib

from anycomm import _arrays
from anycomm._control.faults import name_ranks
from anycomm._device import Device
from anycomm._errors import BackendUnavailableError
from anycomm._runtime import process
from anycomm._runtime.group import Group

# NCCL refuses two ranks on one GPU unless it takes them for different hosts.
_SHARING = {
    "NCCL_NET": "Socket",
    "NCCL_IB_DISABLE": "1",
    "NCCL_P2P_DISABLE": "1",
    "NCCL_SHM_DISABLE": "1",
    "NCCL_NVLS_ENABLE": "0",
}


def _framework(kind: str, preferred: str | None) -> tuple[str, int]:
    """One that can use this kind of device, and how many it sees. Imported ones come first."""
    able = [info for info in _arrays.frameworks() if kind in info.memory]
    able.sort(key=lambda info: info.types[0].partition(".")[0] not in sys.modules)
    for name in [preferred] if preferred else [info.name for info in able]:
        try:
            if count := _arrays.adapter_named(name).device_count(kind):
                return name, count
        except ValueError:
            continue
    return "", 0


def _identity(framework: str, device: Device) -> str:
    uuid = _arrays.adapter_named(framework).device_uuid(device)
    return uuid or f"{device} of {os.environ.get('CUDA_VISIBLE_DEVICES')}"


def bind(group: Group, wanted: str, preferred: str | None, exclusive: bool) -> None:
    """`wanted` is a kind or a device. With `exclusive`, ranks may not share one. Collective."""
    job = group.job
    kind, _, given = wanted.partition(":")
    sharing = os.environ.get("ANYCOMM_SHARE_GPU") == "1"
    framework, count = _framework(kind, preferred)
    # A scheduler may show each rank only its own devices, under the same numbers.
    visible = [_identity(framework, Device(f"{kind}:{index}")) for index in range(count)]
    views = group.gather(f"{job.hosts[job.rank]} {zlib.crc32(' '.join(visible).encode())}")
    alike = [rank for rank, view in enumerate(views) if view == views[job.rank]]
    whole_host = len(alike) == job.hosts.count(job.hosts[job.rank])
    index = int(given) if given else job.local_rank if whole_host else alike.index(job.rank)
    if count and not given and (sharing or not exclusive):
        index %= count
    problem, taken = "", visible[index] if index < count else ""
    advice = "start fewer ranks, or set ANYCOMM_SHARE_GPU=1 to share one for a correctness run"
    if not count:
        problem = f"no {kind} device was found; `anycomm backends` says what is missing"
    elif index >= count:
        fix = "name another" if given else advice
        problem = f"it would take {kind}:{index}, but its host shows {count} device(s); {fix}"
    claims = [json.loads(claim) for claim in group.gather(json.dumps([index, problem, taken]))]
    users: dict[tuple[str, str], list[int]] = {}
    for rank, (_, reason, identity) in enumerate(claims):
        if reason:
            raise BackendUnavailableError(f"rank {rank} has no device: {reason}", [rank])
        users.setdefault((job.hosts[rank], identity), []).append(rank)
    sharers = max(users.values(), key=len)
    if exclusive and len(sharers) > 1:
        if not sharing:
            text = f"{name_ranks(sharers)} would use one device, {kind}:{claims[sharers[0]][0]}"
            raise BackendUnavailableError(f"{text}; {advice}", sharers)
        os.environ.update(_SHARING, NCCL_HOSTID=f"anycomm-{process.identity()}")
        if len(set(job.hosts)) == 1:
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    group.device, group.framework = Device(f"{kind}:{index}"), framework
    _arrays.adapter_named(framework).bind(group.device)
