"""anycomm as a backend of torch.distributed, with Gloo as the oracle."""

import ast
import sys
from pathlib import Path

import pytest

import anycomm
import ranks
from plugins.torch import distributed_job
from plugins.torch.distributed_job import error_of, join
from standin import cuda_torch

SOURCE = ast.parse(Path(__file__).with_name("distributed_cases.py").read_text())
CASES = [node.name for node in SOURCE.body if isinstance(node, ast.FunctionDef)][2:]


def plain(value):
    if isinstance(value, list):
        return [plain(item) for item in value]
    if getattr(value, "is_sparse", False):
        return plain([value.coalesce().indices(), value.coalesce().values()])
    return value.tolist() if hasattr(value, "tolist") else value


def outcome(case, group, async_op):
    work, results = case(group=group, async_op=async_op)
    if work is not None:
        work.wait()
    return plain(results)


def futures(dist, torch):
    """The others join only after rank 0 has its future, so that one is made while pending."""
    x, y, go = torch.ones(2), torch.ones(2), torch.zeros(1)
    if dist.get_rank():
        dist.recv(go, 0)
    work = dist.all_reduce(x, async_op=True)
    future = work.get_future().then(
        lambda done: done.value()[0] + dist.all_reduce(y, async_op=True).get_future().wait()[0]
    )
    pending = not work.is_completed() and not future.done()
    if dist.get_rank() == 0:
        for peer in (1, 2):
            dist.send(go, peer)
    return pending, future.wait().tolist(), work.is_completed(), plain(work.result())


def subgroups(dist, torch):
    rank, ends, alone = dist.get_rank(), dist.new_group([0, 2]), dist.new_group([1])
    x, group = torch.tensor([float(rank)]), alone if rank == 1 else ends
    dist.broadcast(x, 1 if rank == 1 else 2, group)
    dist.all_reduce(x, group=group)
    with anycomm.adopt(group) as comm:
        adopted = comm.backend, comm.all_gather_object(rank)
    dist.destroy_process_group(group)
    return x.item(), adopted


def refusals(dist, torch, group):
    x, peer = torch.ones(3), (dist.get_rank() + 1) % 3
    calls = {
        "can't be negative": lambda: dist.isend(x, peer, group, tag=-5),
        "no ReduceOp.BAND": lambda: dist.all_reduce(x, dist.ReduceOp.BAND, group),
        "only ReduceOp.SUM": lambda: dist.all_reduce(x.to_sparse(), dist.ReduceOp.MAX, group),
        "only for NCCL": lambda: dist.all_reduce(x, dist._make_nccl_premul_sum(2.0), group),
        "each of 3 ranks": lambda: dist.all_gather([x], x, group),
        "needs 3 elements": lambda: dist.all_gather([torch.ones(2)] * 3, x, group),
        "don't divide": lambda: dist.all_to_all_single(torch.ones(4), torch.ones(4), group=group),
        "split sizes": lambda: dist.all_to_all_single(x, x + 1, [1, 1, 1], [1, 1, 2], group),
        "sent 1 elements": lambda: dist.all_to_all(list(torch.ones(3, 2)), list(x), group),
    }
    return {cause: error_of(call) for cause, call in calls.items()}


def tour(file, backend):
    import torch

    from plugins.torch import distributed_cases

    dist = join(file, backend)
    gloo = dist.new_group(backend="gloo")
    found = {"refusals": refusals(dist, torch, None)}  # first, as the group must outlive them
    for name in CASES:
        case = getattr(distributed_cases, name)
        ours = [outcome(case, dist.group.WORLD, async_op) for async_op in (False, True)]
        found[name] = ours, outcome(case, gloo, False)
    uneven = [torch.zeros(rank) for rank in range(3)]
    dist.all_gather(uneven, torch.ones(dist.get_rank()))
    found |= {"uneven": plain(uneven), "futures": futures(dist, torch)}
    found["Gloo's refusals"] = refusals(dist, torch, gloo)
    found |= {"subgroups": subgroups(dist, torch)}
    dist.destroy_process_group()
    return found


@pytest.fixture(scope="module", params=distributed_job.setups("anycomm", distributed_job.MIXED))
def found(request, tmp_path_factory):
    return distributed_job.values(tour, 3, tmp_path_factory.mktemp("tour") / "store", request.param)


@pytest.mark.parametrize("case", CASES)
def test_a_call_gives_what_gloo_gives(found, case):
    for ours, gloo in (rank[case] for rank in found):
        assert ours == [gloo, gloo]


def test_all_gather_of_uneven_tensors(found):
    assert [rank["uneven"] for rank in found] == [[[], [1], [1, 1]]] * 3


def test_a_future_completes_with_nobody_waiting_on_its_work(found):
    assert found[0]["futures"][0]
    assert [rank["futures"][1:] for rank in found] == [([6, 6], True, [[3, 3]])] * 3


def test_new_group(found):
    ends, alone = (4, ("shm", [0, 2])), (1, ("shm", [1]))
    assert [rank["subgroups"] for rank in found] == [ends, alone, ends]


def test_refusals_name_their_cause_and_are_gloos_too(found):
    for cause, error in found[0]["refusals"].items():
        assert cause in str(error)
        assert isinstance(error, type(found[0]["Gloo's refusals"][cause])), cause


def split(file, backend):
    import torch

    dist = distributed_job.join(file, backend)
    world, x = dist.group.WORLD, torch.tensor([10 ** dist.get_rank()])
    for _ in range(3):  # each has the same keys in the store
        if (group := world.split_group([2, 0], group_name="ends")) is not None:
            group.allreduce([x]).wait()
            place = group.rank() if torch.__version__ < "2.14" else 1 - group.rank()
            assert (group.group_name, place, group.size()) == ("ends", world.rank() // 2, 2)
            assert group.communicator.backend == "shm"
            group.shutdown()
    for bad in ([], [0, 0], [0, 3]):
        with pytest.raises(RuntimeError, match="distinct ranks below 3"):
            world.split_group(bad)
    dist.barrier()
    dist.destroy_process_group()
    return x.item()


@pytest.mark.parametrize("setup", distributed_job.setups("gloo", "anycomm"))
def test_split_group(setup, tmp_path):
    assert distributed_job.values(split, 3, tmp_path / "store", setup) == [404, 10, 404]


def end_with_receives_posted(file):
    import threading

    import torch

    dist = join(file)
    peer, group = 1 - dist.get_rank(), dist.new_group()
    dist.irecv(torch.zeros(1), peer, group)
    dist.destroy_process_group(group)
    if peer:
        threading.Thread(target=dist.irecv(torch.zeros(1), peer).wait, daemon=True).start()
        dist.irecv(torch.zeros(1), peer).get_future()
    dist.barrier()


def test_a_group_or_a_program_may_end_with_receives_posted(tmp_path):
    assert ranks.values(end_with_receives_posted, 2, str(tmp_path / "store")) == [None, None]


@pytest.mark.slow
def test_a_newer_torch_finds_the_backend_by_itself():
    program = """
import torch.distributed as dist
dist.init_process_group("anycomm", store=dist.HashStore(), rank=0, world_size=1)
assert dist.group.WORLD.communicator.backend == "shm"
"""
    result = ranks.command([cuda_torch.PYTHON, "-c", program])
    assert result.returncode == 0, result.stderr


def test_importing_torch_knows_nothing_of_anycomm():
    program = """
import sys, torch.distributed as dist
assert not [name for name in sys.modules if name.startswith("anycomm")]
import anycomm_torch
assert "anycomm" not in dist.Backend.backend_list
"""
    result = ranks.command([sys.executable, "-c", program])
    assert result.returncode == 0, result.stderr
