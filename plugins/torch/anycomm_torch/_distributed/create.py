"""Makes what torch asks of a backend for each new group."""

import sys
import weakref
from datetime import timedelta
from typing import Any

from anycomm_torch._distributed import kernels
from anycomm_torch._distributed.backend import InterceptedGloo, backend_class
from anycomm_torch._distributed.group import AnycommGroup
from anycomm_torch._distributed.start import connect


def _group_being_made() -> dict[str, Any]:
    """The variables of torch's function. It tells a backend nothing of the group's others."""
    frame: Any = sys._getframe()
    while frame is not None and frame.f_code.co_name != "_new_process_group_helper":
        frame = frame.f_back
    return {} if frame is None else dict(frame.f_locals)


def create(name: str, store: Any, rank: int, size: int, timeout: timedelta) -> Any:
    """A whole group, or a backend for torch's own if that has others too, such as NCCL."""
    made = _group_being_made()
    names = made["backend_config"].get_device_backend_map() if made else {"cpu": name}
    ours = [device_type for device_type in names if names[device_type] == name]
    backend = backend_class(name)(store, connect(store, rank, size, timeout), name)
    if len(ours) == len(names):
        if isinstance(backend, InterceptedGloo):
            kernels.install("cpu")
        return AnycommGroup(made.get("prefix_store", store), backend, ours, made.get("device_id"))
    if isinstance(backend, InterceptedGloo):
        backend.allow_offspring()
    for device_type in ours:
        kernels.install(device_type)
    # C++ neither keeps an InterceptedGloo alive nor shuts it down.
    weakref.finalize(made["pg"], backend.shutdown).atexit = False
    return backend
