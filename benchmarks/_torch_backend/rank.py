"""A rank that times what its parent asks for, and sleeps in between."""

import os
import time
import warnings
from multiprocessing.connection import Connection
from typing import Any

import torch
import torch.distributed as dist

from _torch_backend import calls, steps


def _join(backend: str, store: str, rank: int) -> None:
    if backend == "anycomm":
        import anycomm_torch

        anycomm_torch.register()
    elif backend == "fake":
        import torch.testing._internal.distributed.fake_pg  # noqa: F401
    dist.init_process_group(backend, store=dist.FileStore(store, 2), rank=rank, world_size=2)


def _prepare(name: str, nbytes: int) -> tuple[Any, float]:
    """The call, and a checksum of its first result."""
    x = torch.arange(nbytes // 4) % 61 + 64.0 * dist.get_rank() + 1
    call, results = (getattr(calls, name, None) or getattr(steps, name))(x)
    call()
    values = torch.cat([torch.zeros(0), *(each.to_dense().flatten() for each in results)])
    checksum = float((values.double().abs() * (torch.arange(len(values)) % 7 + 1)).sum())
    for each in results:
        each.mul_(0)  # or sums would grow to infinity
    return call, checksum


def serve(parent: Connection, backend: str, store: str, rank: int) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    warnings.simplefilter("ignore", FutureWarning)
    torch.set_num_threads(1)  # as torchrun does
    _join(backend, store, rank)
    while (request := parent.recv()) is not None:
        if isinstance(request, tuple):
            call, checksum = _prepare(*request)
            parent.send(checksum)
            continue
        dist.barrier()
        start = time.perf_counter()
        for _ in range(request):
            call()
        parent.send((time.perf_counter() - start) / request)
    dist.destroy_process_group()
