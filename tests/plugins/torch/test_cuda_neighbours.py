"""torch-nccl beside torch.distributed's own NCCL groups."""

import mmap
import os
import pickle
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import anycomm
import standin
from anycomm import _introspect
from plugins.torch import cuda_job
from plugins.torch.cuda_job import eventually, folder, gpu, values
from shared_job import Cases

pytestmark = pytest.mark.slow

N = 2
ALL = np.stack([np.arange(1, 7).reshape(N, 3) + 10 * rank for rank in range(N)])
"""Each rank's input."""
case = Cases()


@case
def both_reduce(comm, dist):
    x = gpu([1])
    dist.all_reduce(x)
    comm.all_reduce(x)
    dist.all_reduce(x, async_op=True).wait()
    assert values(comm.all_reduce(x, async_op=True).wait()) == [N**4]


@case
def the_flight_recorder_dumps_on_demand(comm, dist):
    """It must hold the program's calls, and none of anycomm's."""
    import torch

    values(comm.all_gather(gpu([1])))
    dist.broadcast(x := gpu([1]), 0)
    values(x)
    torch._C._distributed_c10d._dump_nccl_trace()  # the first dump imports much of torch
    pipe, dump = folder() / f"pipe{comm.rank}.pipe", folder() / f"dump{comm.rank}"
    eventually(pipe.exists)
    writer = os.open(pipe, os.O_WRONLY | os.O_NONBLOCK)
    os.write(writer, b"1")
    os.close(writer)
    eventually(lambda: dump.exists() and dump.read_bytes().endswith(pickle.STOP))
    entries = pickle.loads(dump.read_bytes())["entries"]
    assert entries[-1]["profiling_name"] == "nccl:broadcast"
    assert {(entry["pg_id"], entry["process_group"][1]) for entry in entries} == {(0, "default_pg")}


@case
def a_group_is_adopted(comm, dist):
    with anycomm.adopt(dist.group.WORLD, timeout=30) as adopted:
        assert (adopted.backend, adopted.device) == ("torch-nccl", f"cuda:{comm.rank}")
        assert values(adopted.all_gather(gpu(adopted.rank))) == list(range(N))
    assert standin.contexts() == [comm.rank]


def arrays(rank, root):
    """Each baseline's input, the shape of its `out`, and what it must leave there or in place."""
    mine, at_root = ALL[rank], rank == root
    return {
        "barrier": (None, None, None),
        "broadcast": (mine, None, ALL[root]),
        "all_gather": (mine, ALL.shape, ALL),
        "all_to_all": (mine, mine.shape, ALL[:, rank]),
        "gather": (mine, ALL.shape, ALL) if at_root else (mine, None, mine),
        "scatter": (mine if at_root else None, (3,), ALL[root, rank]),
        "all_reduce": (mine, mine.shape, ALL.sum(0)),
        "reduce": (mine, mine.shape, ALL.sum(0)) if at_root else (mine, None, mine),
        "reduce_scatter": (mine, (3,), ALL.sum(0)[rank]),
        "sendrecv": (mine, mine.shape, ALL[rank - 1]),
        "recv" if at_root else "send": (mine, None, ALL[1 - root]),
    }


@case
def baselines_are_right(comm, dist):
    for root in range(N):
        for op, (given, shape, expected) in arrays(comm.rank, root).items():
            x = None if given is None else gpu(given)
            out = None if shape is None else gpu(np.zeros(shape))
            peer = 1 - comm.rank if op in ("send", "recv") else root
            call = _introspect.baseline(comm, op, x, out, "sum", peer)
            before = standin.count("launch")
            call()
            assert standin.count("launch") > before, op
            assert np.array_equal(values(x if out is None else out), expected), op


@case
def object_baselines_run(comm, dist):
    message = "send_object" if comm.rank else "recv_object"
    for op in ("all_gather_object", "broadcast_object", "gather_object", "scatter_object", message):
        root = 1 - comm.rank if op == message else 0
        call = _introspect.baseline(comm, op, ["a", "b"], None, root=root)
        before = standin.count("launch")
        call()
        assert standin.count("launch") > before, op


@case
def the_environment_is_left_alone(comm, dist):
    found = {name for name in os.environ if name.startswith("TORCH_NCCL")}
    assert found == {"TORCH_NCCL_DEBUG_INFO_PIPE_FILE", "TORCH_NCCL_ENABLE_MONITORING"}
    assert os.environ["TORCH_NCCL_ENABLE_MONITORING"] == "1"


@case
def torch_knows_the_baselines_variables(comm, dist):
    import torch

    from anycomm_torch._nccl import _VARIABLES

    library = Path(torch.__file__).with_name("lib") / "libtorch_cuda.so"
    with library.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as binary:
        assert [name for name in _VARIABLES if binary.find(name.encode()) < 0] == []


@case
def split_group_works(comm, dist):
    group = dist.split_group(split_ranks=[list(range(N))])
    dist.all_reduce(x := gpu([1]), group=group)
    assert values(x) == [N]


def job(first):
    os.environ["TORCH_NCCL_DEBUG_INFO_PIPE_FILE"] = str(folder() / "pipe")
    os.environ["TORCH_FR_DUMP_TEMP_FILE"] = str(folder() / "dump")
    os.environ["TORCH_NCCL_ENABLE_MONITORING"] = "1"
    if first == "torch":
        dist = cuda_job.start_torch()
    with cuda_job.start() as comm:
        if first == "anycomm":
            dist = cuda_job.start_torch()
        problems = cuda_job.attempt({name: partial(case[name], comm, dist) for name in case})
    dist.destroy_process_group()
    assert standin.count("communicators") == 0
    return problems


@pytest.mark.parametrize("name", case)
@pytest.mark.parametrize("first", ["anycomm", "torch"])
def test(first, name):
    cuda_job.assert_passed(name, cuda_job.shared(job, N, first))
