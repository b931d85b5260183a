"""How much memory there is, and how ranks agree that it ran out."""

import contextlib
import ctypes
import re
import resource
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from anycomm._device import Device

# Each version of cgroups: its controller's name, where it is mounted, and its two files.
_CGROUPS = (
    ("", "/sys/fs/cgroup", "memory.max", "memory.current"),
    ("memory", "/sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes"),
)


def _field(file: Path, name: str) -> int:
    found = re.search(rf"^{name}:?\s+(\d+)( kB)?", file.read_text(), re.M)
    return int(found[1]) * (1024 if found[2] else 1) if found else 0


def _cgroup_free_bytes() -> Iterator[int]:
    lines = Path("/proc/self/cgroup").read_text().splitlines()
    places = dict(line.split(":", 2)[1:] for line in lines)
    for controller, mount, limit, usage in _CGROUPS:
        inner = Path(places.get(controller, "/").lstrip("/"))
        for folder in (Path(mount, part) for part in (inner, *inner.parents)):
            with contextlib.suppress(OSError, ValueError):  # no such group, or no limit
                free = int((folder / limit).read_text()) - int((folder / usage).read_text())
                yield free + _field(folder / "memory.stat", "(?:total_)?inactive_file")


def host_free_bytes(ranks_on_host: int) -> int:
    """The bytes that each of this host's ranks can take. Past that, Linux kills a process."""
    candidates = [_field(Path("/proc/meminfo"), "MemAvailable")]
    with contextlib.suppress(OSError):
        candidates += _cgroup_free_bytes()
    free = min(candidates) // ranks_on_host
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    if limit != resource.RLIM_INFINITY:
        free = min(free, limit - _field(Path("/proc/self/status"), "VmSize"))
    return max(free, 0)


def device_free_bytes(device: Device) -> int | None:
    """The free bytes of the current CUDA device; None where that can't be read."""
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    with contextlib.suppress(OSError, AttributeError):
        if device.kind == "cuda":
            read = ctypes.CDLL("libcuda.so.1").cuMemGetInfo_v2
            return None if read(ctypes.byref(free), ctypes.byref(total)) else free.value
    return None


class SkipError(Exception):
    """A size can't be measured. `run_or_skip` raises it on every rank, with the reason."""


def run_or_skip(control: Any, action: Callable[[], object]) -> None:
    """Run a local action on every rank. If memory runs out on any, all raise `SkipError`."""
    problem = None
    try:
        action()
    except SkipError as error:
        problem = str(error)
    except (MemoryError, RuntimeError) as error:
        # torch reports a failed host allocation as a plain RuntimeError.
        if not isinstance(error, MemoryError) and not re.search("(of|ate) memory", str(error)):
            raise
        problem = f"rank {control.rank} ran out of memory: {str(error).strip()[:200]}"
    first = control.all_reduce(np.array([control.rank if problem else control.size]), "min")[0]
    if first < control.size:
        raise SkipError(control.broadcast_object(problem, int(first)))
