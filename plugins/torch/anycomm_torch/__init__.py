"""PyTorch for anycomm: its tensors, Gloo and NCCL, its groups, and anycomm as its backend."""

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
    """Make `"anycomm"` a backend of `torch.distributed`, for CPU tensors."""
    if reason := gloo_unavailable():
        raise BackendUnavailableError(reason)
    import torch.distributed as dist

    from anycomm_torch._distributed.start import create

    dist.Backend.register_backend("anycomm", create, devices=["cpu"])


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
