"""What torch builds on a backend: its compiler, checkpoints, profiler and parallel models."""

import copy
from pathlib import Path

import pytest

from plugins.torch import distributed_job
from plugins.torch.distributed_job import await_file
from shared_job import Cases, assert_passed

case = Cases()


def model(torch):
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 4))


def assert_gradients_average(torch, dist, parallel, alone, whole=lambda gradient: gradient):
    """Over three steps, since DDP rebuilds its buckets in the second."""
    x = torch.arange(16.0).view(2, 2, 4) / 16
    for _ in range(3):
        for module, batch in ((parallel, x[dist.get_rank()]), (alone, x)):
            module.zero_grad()
            module(batch).square().mean().backward()
        for ours, expected in zip(parallel.parameters(), alone.parameters(), strict=True):
            torch.testing.assert_close(whole(ours.grad), expected.grad)


@case
def it_is_anycomm_on_the_cpu(torch, dist, path):
    group = dist.group.WORLD
    assert torch.device("cpu") in group._device_types
    assert group._get_backend(torch.device("cpu")).calls.communicator.backend == "shm"
    assert group.name() == dist.get_backend() or dist.get_backend() == distributed_job.MIXED
    assert dist.distributed_c10d._get_object_coll_device() == "cpu"


@case
def compile_around_ddp(torch, dist, path):
    ddp = torch.nn.parallel.DistributedDataParallel(model(torch))
    assert_gradients_average(torch, dist, torch.compile(ddp, backend="aot_eager"), model(torch))


@case
def compile_inside_ddp(torch, dist, path):
    ddp = torch.nn.parallel.DistributedDataParallel(torch.compile(model(torch), backend="eager"))
    assert_gradients_average(torch, dist, ddp, model(torch))


@case
def compile_around_collectives(torch, dist, path):
    def whole_graph(x):
        both, part, swapped = torch.empty(4), torch.empty(2), torch.empty(2)
        dist.all_reduce(x)
        dist.all_gather_into_tensor(both, x + dist.get_rank())
        dist.reduce_scatter_tensor(part, both)
        dist.all_to_all_single(swapped, part)
        return swapped

    def with_breaks(x):
        rank, parts = dist.get_rank(), [torch.empty(2), torch.empty(2)]
        dist.broadcast(x := x + rank, 1)
        dist.all_reduce(x, async_op=True).wait()
        dist.barrier()
        dist.all_gather(parts, x * rank)
        dist.gather(x, parts if rank else None, 1)
        dist.scatter(x, parts if rank else None, 1)
        dist.reduce(x, 1)
        dist.send(x, 0, tag=3) if rank else dist.recv(x, 1, tag=3)
        return x + parts[0]

    for function in (whole_graph, with_breaks):
        compiled = torch.compile(function, backend="aot_eager", fullgraph=function is whole_graph)
        assert compiled(torch.arange(2.0)).tolist() == function(torch.arange(2.0)).tolist()


@case
def ddp_goes_on_with_backward_while_a_bucket_is_reduced(torch, dist, path):
    dist.group.WORLD._get_backend(torch.device("cpu")).calls.overlaps = True  # needs spare cores
    ddp = torch.nn.parallel.DistributedDataParallel(model(torch), bucket_cap_mb=1e-5)
    assert_gradients_average(torch, dist, ddp, model(torch))
    x = torch.ones(4, requires_grad=True)
    loss = ddp(x).sum()
    if dist.get_rank():  # starts only once rank 0 has been through every layer
        await_file(path)
    x.register_hook(lambda _: Path(path).touch())
    loss.backward()


@case
def ddp_with_a_sparse_embedding(torch, dist, path):
    ddp = torch.nn.parallel.DistributedDataParallel(torch.nn.Embedding(4, 1, sparse=True))
    ddp(torch.tensor([dist.get_rank(), 3])).sum().backward()
    assert ddp.module.weight.grad.to_dense().flatten().tolist() == [0.5, 0.5, 0, 1]


@case
def fully_sharded(torch, dist, path):
    from torch.distributed.fsdp import fully_shard

    sharded = fully_shard(model(torch), mesh=dist.init_device_mesh("cpu", (2,)))
    assert_gradients_average(torch, dist, sharded, model(torch), lambda grad: grad.full_tensor())


@case
def tensor_parallel(torch, dist, path):
    from torch.distributed.tensor import parallel

    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    split = parallel.parallelize_module(model(torch), dist.init_device_mesh("cpu", (2,)), plan)
    torch.testing.assert_close(split(torch.ones(4)) + 0, model(torch)(torch.ones(4)))


@case
def a_sharded_tensor_is_gathered_on_the_cpu(torch, dist, path):
    from torch.distributed._shard import sharded_tensor, sharding_spec

    if dist.get_backend() != distributed_job.MIXED:  # for which torch takes the GPU
        spec = sharding_spec.ChunkShardingSpec(0, ["rank:0/cpu", "rank:1/cpu"])
        whole = None if dist.get_rank() else torch.zeros(4, 2)
        sharded_tensor.ones(spec, 4, 2).gather(0, whole)
        assert whole is None or whole.sum() == 8


@case
def a_checkpoint_is_saved_while_the_job_goes_on(torch, dist, path):
    import torch.distributed.checkpoint as dcp

    state, loaded = {"w": torch.arange(3.0)}, {"w": torch.zeros(3)}
    dcp.async_save(state, checkpoint_id=path).result()
    saving = dcp.async_save(state, checkpoint_id=path, process_group=dist.new_group())
    for _ in range(50):
        dist.all_reduce(torch.ones(1))
    saving.result()
    dcp.load(loaded, checkpoint_id=path)
    assert loaded["w"].tolist() == [0, 1, 2]


@case
def the_profiler_sees_each_call(torch, dist, path):
    with torch.profiler.profile(record_shapes=True) as profile:
        dist.all_reduce(torch.ones(4))
        dist.broadcast(torch.ones(2, 3), 0, async_op=True).wait()
    shapes = {event.name: event.input_shapes for event in profile.events()}
    name = "gloo" if dist.get_backend() == "gloo" else "anycomm"
    assert "c10d::allreduce_" in shapes
    assert (shapes[f"{name}:all_reduce"], shapes[f"{name}:broadcast"]) == ([[4]], [[2, 3]])


@case
def a_dispatch_mode_sees_each_call(torch, dist, path):
    from torch.distributed.tensor.debug import CommDebugMode

    with CommDebugMode() as mode:
        dist.all_reduce(x := torch.ones(1))
    assert (mode.get_total_counts(), x.item()) == (1, 2)


@case
def a_function_mode_sees_each_call(torch, dist, path):
    class Recording(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **kwargs or {})

    seen, x = [], torch.ones(1)
    with Recording():
        dist.all_reduce(x)
    assert dist.all_reduce in seen and x.item() == 2


@case
def a_model_that_holds_a_group_is_copied(torch, dist, path):
    ddp = copy.deepcopy(torch.nn.parallel.DistributedDataParallel(model(torch)))
    assert_gradients_average(torch, dist, ddp, model(torch))


@case
def integers_are_averaged_as_lightning_does_on_gloo(torch, dist, path):
    x = torch.tensor([3, -3, 8]) + dist.get_rank()
    expected = (2 * (x - dist.get_rank()) + 1).div(2).long()
    dist.all_reduce(x, dist.ReduceOp.AVG)
    assert x.tolist() == expected.tolist() == [3, -2, 8]


@case
def inference_mode(torch, dist, path):
    with torch.inference_mode():
        x, parts = torch.ones(2, 2).t(), [torch.zeros(2, 2).t() for _ in range(2)]
        works = [dist.all_reduce(x, async_op=True), dist.barrier(async_op=True)]
        works.append(dist.all_gather(parts, torch.ones(2, 2), async_op=True))
    assert all(work.wait() for work in works)
    assert (x.sum(), sum(parts).sum()) == (8, 8)


@case
def a_forked_loader_leaves_the_group_working(torch, dist, path):
    loader = torch.utils.data.DataLoader(range(3), num_workers=1, multiprocessing_context="fork")
    for step, x in enumerate(loader):
        dist.all_reduce(x)
        assert x.item() == 2 * step


@case
def a_groups_hooks_see_each_call(torch, dist, path):
    """Last, since it ends the process's shortcuts. Groups have hooks from torch 2.14."""
    if hasattr(dist.ProcessGroup, "register_pre_hook") and dist.get_backend() == "anycomm":
        seen = []
        dist.group.WORLD.register_pre_hook(1, lambda call: seen.append("before"))
        dist.group.WORLD.register_post_hook(1, lambda call: seen.append("after"))
        dist.all_reduce(torch.ones(1))
        assert seen == ["before", "after"]


def job(folder, backend):
    return distributed_job.on_own_groups(case, folder, backend)


@pytest.fixture(scope="module", params=distributed_job.EVERY_SETUP)
def failures(request, tmp_path_factory):
    return distributed_job.values(job, 2, tmp_path_factory.mktemp("stack"), request.param)


@pytest.mark.parametrize("name", case)
def test(failures, name):
    assert_passed(name, failures)
