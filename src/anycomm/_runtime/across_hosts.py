"""What is added to a host backend that spans hosts: the check in band, and two levels."""

import os

from anycomm._algorithms import hops
from anycomm._algorithms.two_level import TwoLevel
from anycomm._core.drivers import Driver
from anycomm._core.frames import Link
from anycomm._core.in_band import FramingDriver
from anycomm._core.opening import CARRIED_BYTES, Opening
from anycomm._device import CPU
from anycomm._runtime.bootstrap import GroupBootstrap
from anycomm._runtime.drivers import driver_for
from anycomm._runtime.group import Group
from anycomm.plugin._registry import registry

SWITCH = "ANYCOMM_TWO_LEVEL"
# The room in a slot. One that is sent whole stays within an Ethernet packet, or a cache line.
PACKET_ROOM, CACHE_LINE_ROOM = 1024, 24


def wants_two_levels() -> bool:
    value = os.environ.get(SWITCH) or "1"
    if value not in ("0", "1"):
        raise ValueError(f"{SWITCH} is 0 or 1; got {value!r}")
    return value == "1"


def extend(group: Group, in_band: bool) -> None:
    """Collective. The group's drivers are those of a backend that works on host memory."""
    # Only host memory is copied into a slot or into shared memory, and all ranks must choose alike.
    on_device = "y" if group.drivers[-1].addresses_device else ""
    host_only = group.device == CPU or not any(group.gather(on_device))
    hosts, local, two_level = [[rank] for rank in range(group.size)], None, None
    if group.two_levels and host_only and len(group.drivers) > 1:
        by_host: dict[str, list[int]] = {}
        for rank, member in enumerate(group.members):
            by_host.setdefault(group.job.hosts[member], []).append(rank)
        if len(by_host) < group.size:
            hosts = list(by_host.values())
            here = by_host[group.job.hosts[group.job.rank]]
            local = group.local_driver = _local_driver(group, here)
            two_level = TwoLevel(hosts, group.rank, local, group.drivers[-1].backend.blocking)
    if in_band:
        rooms = (PACKET_ROOM, CARRIED_BYTES) if host_only else (0, 0)
        links = [Link(driver, *rooms) for driver in group.drivers]
        within = None if local is None else Link(local, CACHE_LINE_ROOM, CACHE_LINE_ROOM)
        opening = Opening(hops.plan(hosts, group.rank), group.rank, links[-1], within)
        group.drivers[:] = [FramingDriver(link, opening) for link in links]
    group.drivers[-1].two_level = two_level


def _local_driver(group: Group, ranks: list[int]) -> Driver:
    """That of the first backend for one host, among these ranks."""
    infos = (entry.info for entry in registry().backends if entry.info)
    kind = next(info for info in infos if info.one_host and "cpu" in info.memory).factory()
    with group.procedure.in_library():
        backend = kind(ranks.index(group.rank), len(ranks), CPU, GroupBootstrap(group, ranks))
    return driver_for(group, backend)
