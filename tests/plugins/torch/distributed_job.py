"""Jobs on anycomm as a backend of torch.distributed, and what their ranks share."""

import os
import time
import traceback
from datetime import timedelta
from pathlib import Path

import pytest

import anycomm_torch
import ranks
from standin import cuda_torch

MIXED = "cpu:anycomm,cuda:fake"
"""torch's own ProcessGroup then holds the backend, as it does beside NCCL."""
ENV = {"GLOO_SOCKET_IFNAME": "lo"}


def setups(first, *others):
    """Each backend string on this torch, and on the slow tests' newer one. The first is quick."""
    return [
        pytest.param(
            (backend, within),
            id=f"{backend}{'-newer torch' if within else ''}",
            marks=[pytest.mark.slow] if within or backend != first else [],
        )
        for within in ((), cuda_torch.WITHIN)
        for backend in (first, *others)
    ]


EVERY_SETUP = setups("anycomm", "gloo", MIXED)


def values(function, n, path, setup):
    backend, within = setup
    env = ENV | ({"ANYCOMM_REPLACE_GLOO": "1"} if backend == "gloo" else {})
    return ranks.values(function, n, str(path), backend, env=env, within=within, deadline=180)


# The rest is for the ranks.


def join(file, backend="anycomm", seconds=60):
    import torch.distributed as dist

    if backend == MIXED:
        import torch.testing._internal.distributed.fake_pg  # noqa: F401
    if backend != "gloo":
        anycomm_torch.register()
    where = {"rank": ranks.my_rank(), "world_size": int(os.environ["WORLD_SIZE"])}
    dist.init_process_group(backend, f"file://{file}", timedelta(seconds=seconds), **where)
    return dist


def await_file(path):
    limit = time.monotonic() + 30
    while not Path(path).exists():
        assert time.monotonic() < limit
        time.sleep(0.01)


def error_of(call):
    try:
        call()
    except Exception as error:
        return error
    return None


def on_own_groups(cases, folder, backend):
    """The traceback of each case that failed. A case takes torch, torch.distributed and a path."""
    import torch

    failures = {}
    for name, function in cases.items():
        dist = join(f"{folder}/{name}.store", backend)
        try:
            function(torch, dist, f"{folder}/{name}")
        except (Exception, pytest.fail.Exception):
            failures[name] = traceback.format_exc()
            traceback.print_exc()  # in case the job now hangs
        dist.destroy_process_group()
    return failures
