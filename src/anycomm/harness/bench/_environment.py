"""What a result file says of the machine: versions, hardware, and a few named variables."""

import contextlib
import os
import platform
import re
from collections.abc import Iterable
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import anycomm
from anycomm._launch.detect import detect
from anycomm.plugin._registry import registry

# Listed by name and not by prefix, because launchers keep secrets in variables with the same
# prefixes.
_VARIABLES = re.compile(
    r"ANYCOMM_(BACKEND|SHARE_GPU|TWO_LEVEL)|CUDA_(VISIBLE_DEVICES|DEVICE_MAX_CONNECTIONS)"
    r"|(OMP|MKL|OPENBLAS)_NUM_THREADS|GLOO_(SOCKET_IFNAME|DEVICE_TRANSPORT)"
    r"|NCCL_(ALGO|PROTO|BUFFSIZE|CROSS_NIC|NET|NET_PLUGIN|NET_GDR_LEVEL|SOCKET_IFNAME|IB_HCA"
    r"|IB_GID_INDEX|IB_QPS_PER_CONNECTION|P2P_LEVEL|(IB|P2P|SHM)_DISABLE|(NVLS|COLLNET)_ENABLE"
    r"|(MIN|MAX)_(NCHANNELS|CTAS))"
    r"|OMPI_MCA_(btl|pml|mtl|coll|smsc)|UCX_(TLS|NET_DEVICES)|FI_PROVIDER"
)


def _found(file: Path, pattern: str) -> str | None:
    with contextlib.suppress(OSError):
        if match := re.search(pattern, file.read_text(), re.M):
            return match[1]
    return None


class Placement(NamedTuple):
    """Where one rank runs."""

    host: str
    pid: int
    host_id: str
    """The same for ranks that share memory and a clock."""
    cores: list[int]
    device: int

    @classmethod
    def here(cls, device: int) -> "Placement":
        boot = _found(Path("/proc/sys/kernel/random/boot_id"), "(.+)") or platform.node()
        offset = _found(Path("/proc/self/timens_offsets"), "^monotonic(.+)") or ""
        host_id = " ".join([boot, *offset.split()])
        return cls(platform.node(), os.getpid(), host_id, sorted(os.sched_getaffinity(0)), device)


def describe(
    places: list[Placement], backends: Iterable[str], arrays: Iterable[str]
) -> dict[str, Any]:
    names = set(backends)
    wanted = ["numpy", *arrays]
    for entry in registry().backends:
        if entry.info and entry.name in names:
            wanted += [entry.distribution, *entry.info.distributions]
    versions = {"anycomm": anycomm.__version__, "python": platform.python_version()}
    for name in wanted:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions.setdefault(name, metadata.version(name))
    gpus = Path("/proc/driver/nvidia/gpus").glob("*/information")
    return {
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "launcher": detect().launcher,
        "ranks": len(places),
        "hosts": list(dict.fromkeys(place.host for place in places)),
        "system": f"{platform.system()} {platform.release()} {platform.machine()}",
        "cpu": _found(Path("/proc/cpuinfo"), r"^model name\s*: (.+)") or platform.machine(),
        "cores": len({(place.host_id, core) for place in places for core in place.cores}),
        "memory_bytes": os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
        "gpus": [_found(file, r"^Model:\s*(.+)") for file in sorted(gpus)],
        "versions": versions,
        "variables": {k: v for k, v in sorted(os.environ.items()) if _VARIABLES.fullmatch(k)},
        "placement": [{"host": p.host, "pid": p.pid, "device": p.device} for p in places],
    }
