"""PyTorch for anycomm: its tensors, Gloo and NCCL, its groups, and anycomm as its backend."""

import os
import sys

from anycomm.plugin import (
    Adoption,
    ArrayAdapter,
    ArrayInfo,
    Backend,
    BackendInfo,
    BackendUnavailableError,
    Broadcast,
    Launch,
    hookimpl,
)
from anycomm_torch._available import gloo_unavailable, nccl_unavailable

__all__ = ["register"]


def register() -> None:
    """Make `"anycomm"` a backend of `torch.distributed`."""
    if reason := gloo_unavailable():
        raise BackendUnavailableError(reason)
    from anycomm_torch._distributed import registration

    registration.register()


def _replace_gloo(torch: object) -> None:
    if not gloo_unavailable():  # else there is nothing to replace
        from anycomm_torch._distributed import registration

        registration.replace_gloo()


def _load_arrays() -> ArrayAdapter:
    import torch

    from anycomm_torch._arrays import TorchArrays
    from anycomm_torch._rocm import RocmArrays

    return RocmArrays() if torch.version.hip else TorchArrays()


def _load_gloo() -> type[Backend]:
    from anycomm_torch._gloo import Gloo

    return Gloo


def _load_nccl() -> type[Backend]:
    from anycomm_torch._nccl import Nccl

    return Nccl


@hookimpl
def anycomm_arrays() -> list[ArrayInfo]:
    return [ArrayInfo("torch", 1, _load_arrays, ("torch.Tensor",), ("cpu", "cuda"))]


@hookimpl
def anycomm_backends() -> list[BackendInfo]:
    return [
        BackendInfo(
            "torch-gloo", 1, _load_gloo, ("cpu",), gloo_unavailable, distributions=("torch",)
        ),
        BackendInfo(
            "torch-nccl", 1, _load_nccl, ("cuda",), nccl_unavailable, distributions=("torch",)
        ),
    ]


@hookimpl
def anycomm_adopt(obj: object) -> Adoption | None:
    if "torch.distributed" not in sys.modules:  # then nothing can be one of its groups
        return None
    from anycomm_torch._adopt import adoption

    return adoption(obj)


@hookimpl
def anycomm_rendezvous(launch: Launch) -> Broadcast | None:
    from anycomm_torch._rendezvous import store_broadcast

    return store_broadcast(launch)


_switch = os.environ.get("ANYCOMM_REPLACE_GLOO", "")
if _switch not in ("", "0", "1"):
    raise ValueError(f"ANYCOMM_REPLACE_GLOO is 1 or 0; got {_switch!r}")
if _switch == "1":
    import wrapt

    wrapt.register_post_import_hook(_replace_gloo, "torch")
