"""Paddle's tensors, its Gloo process groups, and NCCL. Importing this imports no Paddle."""

import sys

from anycomm.plugin import Adoption, ArrayAdapter, ArrayInfo, Backend, BackendInfo, hookimpl
from anycomm_paddle._availability import why_no_gloo, why_no_nccl


def _load_gloo() -> type[Backend]:
    from anycomm_paddle._gloo import Gloo

    return Gloo


def _load_nccl() -> type[Backend]:
    from anycomm_paddle._nccl import Nccl

    return Nccl


def _load_arrays() -> ArrayAdapter:
    from anycomm_paddle._arrays import PaddleArrays

    return PaddleArrays()


@hookimpl
def anycomm_backends() -> list[BackendInfo]:
    builds = ("paddlepaddle", "paddlepaddle-gpu")
    return [
        BackendInfo("paddle-gloo", 1, _load_gloo, ("cpu",), why_no_gloo, distributions=builds),
        BackendInfo("paddle-nccl", 1, _load_nccl, ("cuda",), why_no_nccl, distributions=builds),
    ]


@hookimpl
def anycomm_arrays() -> list[ArrayInfo]:
    return [ArrayInfo("paddle", 1, _load_arrays, ("paddle.Tensor",), ("cpu", "cuda"))]


@hookimpl
def anycomm_adopt(obj: object) -> Adoption | None:
    groups = sys.modules.get("paddle.distributed.communication.group")
    if groups is None or not isinstance(obj, groups.Group):
        return None
    from anycomm_paddle._adopt import adopt

    return adopt(obj)
