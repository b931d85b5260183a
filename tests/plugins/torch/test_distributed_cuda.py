"""The torch backend beside NCCL, and with CUDA tensors of its own. The GPU is the stand-in."""

import gc

import pytest

import anycomm_torch
import standin
from plugins.torch import cuda_job
from plugins.torch.cuda_job import gpu, values

pytestmark = pytest.mark.slow


def job(backend):
    import torch

    anycomm_torch.register()
    dist = cuda_job.start_torch(backend)
    rank, on_host, on_gpu = dist.get_rank(), torch.ones(2), gpu([1, 2])
    dist.all_reduce(on_host, async_op=True).wait()
    dist.all_reduce(on_gpu, async_op=True).wait()
    parts, names = [gpu([0]), gpu([0])], [None, None]
    dist.all_gather(parts, gpu([rank]))
    dist.all_gather_object(names, f"rank {rank}")
    dist.barrier()
    both = dist.split_group(split_ranks=[[0, 1]])
    gc.collect()
    for x in (on_host, on_gpu):
        dist.all_reduce(x, group=both)
    library = dist.group.WORLD._get_backend(torch.device("cpu")).calls.communicator.backend
    results = [on_host.tolist(), values(on_gpu), [values(part) for part in parts], names, library]
    used_nccl = standin.count("communicators") > 0
    dist.destroy_process_group()
    return results, used_nccl, standin.take_faults()


@pytest.mark.parametrize(
    "backend", ["cpu:anycomm,cuda:nccl", "cpu:gloo,cuda:nccl", "anycomm", "gloo"]
)
def test_each_tensor_reaches_its_devices_backend(backend):
    variables = {"ANYCOMM_REPLACE_GLOO": str(int("gloo" in backend))}
    results = [[4, 4], [4, 8], [[0], [1]], ["rank 0", "rank 1"], "shm"]
    for outcome in cuda_job.run(job, 2, backend, variables=variables):
        assert (outcome.value, outcome.status) == ((results, "nccl" in backend, []), 0)
