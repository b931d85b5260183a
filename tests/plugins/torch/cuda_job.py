"""Jobs of torch's CUDA build on the stand-in, and what their ranks share."""

import os
import sys
import time
import traceback
from functools import cache
from pathlib import Path

import pytest

import anycomm
import ranks
import standin
from standin import cuda_torch


def run(function, n, *args, variables=None, silent=False):
    env = cuda_torch.env(kernels=True, silent=silent) | {"GLOO_SOCKET_IFNAME": "lo"}
    env |= variables or {}
    return ranks.run(function, n, *args, env=env, within=cuda_torch.WITHIN, deadline=180)


@cache
def shared(function, n, *args, **variables):
    """Each rank's outcome, from a job that runs once for all the tests that ask."""
    try:
        return run(function, n, *args, variables=variables)
    except AssertionError as error:
        return [ranks.Outcome(False, None, 1, str(error))]


def assert_passed(name, outcomes):
    """For a job that returns what `attempt` does."""
    for outcome in outcomes:
        assert outcome.returned and outcome.status == 0, outcome.output
    found = [outcome.value[name] for outcome in outcomes if outcome.value[name]]
    assert not found, "\n".join(found)


# The rest is for the ranks.


def attempt(cases):
    """What went wrong in each of these functions, by name."""
    problems = {}
    for name, function in cases.items():
        os.write(1, f"[{name}] ".encode())
        try:
            function()
            problems[name] = ""
        except (Exception, pytest.fail.Exception):
            problems[name] = traceback.format_exc()
            traceback.print_exc()  # in case the job now hangs
        problems[name] += "\n".join(standin.take_faults())
    return problems


def start(**options):
    return anycomm.init("torch-nccl", **{"timeout": 60, **options})


def on_own_communicators(cases):
    def bound(function):
        def case():
            with start() as comm:
                function(comm)

        return case

    return attempt({name: bound(function) for name, function in cases.items()})


def gpu(values, dtype=None):
    import torch

    return torch.as_tensor(values, dtype=dtype or torch.float32).cuda()


def values(tensor):
    return None if tensor is None else tensor.cpu().tolist()


def folder():
    """The job's own."""
    return Path(sys.argv[1])


def eventually(condition):
    limit = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < limit
        time.sleep(0.005)


def start_torch(backend="nccl"):
    import torch
    import torch.distributed as dist

    rank, size = ranks.my_rank(), int(os.environ["WORLD_SIZE"])
    torch.cuda.set_device(rank)
    store = dist.FileStore(str(folder() / "store"), size)
    device = torch.device("cuda", rank)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, device_id=device)
    return dist
