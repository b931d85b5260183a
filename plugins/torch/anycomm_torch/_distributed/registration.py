"""Tells torch, and the libraries that keep lists of its backends, of anycomm.

It runs while `import torch` may be unfinished, so the backend itself is imported with a group.
"""

import sys
from datetime import timedelta
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
import wrapt
from torch.distributed import distributed_c10d

NAME = "anycomm"
_announced = False


def _create(name: str, store: Any, rank: int, size: int, timeout: timedelta) -> Any:
    from anycomm_torch._distributed.create import create

    return create(name, store, rank, size, timeout)


@cache
def register() -> None:
    # torch's own code puts its tensors on any other device that a backend lists.
    devices = ["cpu", "cuda"] if torch.cuda.device_count() else ["cpu"]
    dist.Backend.register_backend(NAME, partial(_create, NAME), devices=devices)
    if not _has_pluggable_gloo():
        wrapt.wrap_function_wrapper(distributed_c10d, "get_backend", _allow_monitored_barrier)
    wrapt.register_post_import_hook(_tell_accelerate, "accelerate.state")


def _has_pluggable_gloo() -> bool:
    """From 2.14, torch treats Gloo as it does any backend."""
    return hasattr(distributed_c10d, "_create_gloo_process_group")


def _allow_monitored_barrier(get_backend: Any, _: object, args: Any, keywords: Any) -> Any:
    """It refuses a group whose backend isn't named gloo."""
    name = get_backend(*args, **keywords)
    asker = sys._getframe(1).f_code.co_name
    return dist.Backend.GLOO if asker == "monitored_barrier" and NAME in name else name


def _tell_accelerate(state: Any) -> None:
    """On CPUs it takes Gloo, and refuses any other name."""

    def keep_name(prepare: Any, _: object, args: Any, keywords: Any) -> Any:
        name, kind = prepare(*args, **keywords)
        return NAME if name == "gloo" and NAME in (*args, *keywords.values()) else name, kind

    if hasattr(state.PartialState, "_prepare_backend"):
        wrapt.wrap_function_wrapper(state.PartialState, "_prepare_backend", keep_name)


def _replacement(store: Any, rank: int, size: int, timeout: timedelta) -> Any:
    global _announced
    if rank == 0 and not _announced:
        sys.stderr.write('anycomm: replacing torch\'s "gloo" backend (ANYCOMM_REPLACE_GLOO=1)\n')
    _announced = True
    return _create(dist.Backend.GLOO, store, rank, size, timeout)


@cache
def replace_gloo() -> None:
    """`torch.distributed.ProcessGroupGloo` stays the real one, as `torch-gloo` needs."""
    if not _has_pluggable_gloo():
        distributed_c10d.ProcessGroupGloo = _ReplacedGloo("ProcessGroupGloo", (), {})
        return

    def create(opts: Any, backend_options: object) -> Any:
        if opts.enable_reconfigure:
            return distributed_c10d._create_gloo_process_group(opts, backend_options)
        return _replacement(opts.store, opts.group_rank, opts.group_size, opts.timeout)

    gloo, kind = dist.Backend.GLOO, dist.ProcessGroup.BackendType.GLOO
    devices = dist.Backend.backend_capability[gloo]
    dist.Backend.register_backend(gloo, create, True, devices, _backend_type=kind)


class _ReplacedGloo(type):
    """Before 2.14 the function that makes groups names the class, and checks what that gives."""

    def __call__(cls, *args: Any, **keywords: Any) -> Any:
        if sys._getframe(1).f_code.co_name == "_new_process_group_helper":
            return _replacement(*args, **keywords)
        return dist.ProcessGroupGloo(*args, **keywords)

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(getattr(instance, "_backend", instance), dist.ProcessGroupGloo)

    def __getattr__(cls, name: str) -> Any:
        return getattr(dist.ProcessGroupGloo, name)
