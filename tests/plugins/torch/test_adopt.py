import os
from types import SimpleNamespace

import numpy as np
import pytest

import anycomm
import ranks

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"}


def members(obj):
    with anycomm.adopt(obj, timeout=60) as comm:
        return comm.backend, comm.rank, comm.all_gather_object(ranks.my_rank())


def join(file):
    import torch.distributed as dist

    rank, size = ranks.my_rank(), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", f"file://{file}", rank=rank, world_size=size)


def groups(file):
    import torch
    import torch.distributed as dist

    join(file)
    rank, ends = dist.get_rank(), dist.new_group([0, 2])
    found = {"world": members(dist.group.WORLD)}
    found["context"] = members(SimpleNamespace(world_pg=dist.group.WORLD))
    if rank == 1:
        with pytest.raises(ValueError, match="not in that torch group"):
            anycomm.adopt(ends)
    else:
        found["ends"] = members(ends)

    # The owner's receive is posted first, and still gets only the owner's message.
    owners = torch.zeros(1)
    work = dist.irecv(owners, (rank - 1) % 3)
    with anycomm.adopt(dist.group.WORLD) as comm:
        (ours,) = comm.exchange(
            [(np.ones(1, "float32"), (rank + 1) % 3)], [(np.zeros(1, "float32"), (rank - 1) % 3)]
        )
    dist.send(torch.full((1,), 2.0), (rank + 1) % 3)
    work.wait()
    dist.all_reduce(owners)
    found["traffic"] = ours.item(), owners.item()
    dist.destroy_process_group()
    return found


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    return ranks.values(groups, 3, str(tmp_path_factory.mktemp("adopt") / "store"), env=LOOPBACK)


@pytest.mark.parametrize("kind", ["world", "context"])
def test_ranks_match_the_group(found, kind):
    assert [rank[kind] for rank in found] == [("torch-gloo", r, [0, 1, 2]) for r in range(3)]


def test_a_subgroup_starts_among_its_members(found):
    expected = [("torch-gloo", 0, [0, 2]), None, ("torch-gloo", 1, [0, 2])]
    assert [rank.get("ends") for rank in found] == expected


def test_traffic_stays_apart_and_the_group_outlives_close(found):
    assert [rank["traffic"] for rank in found] == [(1, 6)] * 3


def accelerated(file):
    import torch
    from accelerate import Accelerator

    if file:
        join(file)  # Accelerate's own store would listen on every interface
    else:
        del os.environ["LOCAL_RANK"]  # as with no launcher
    accelerator = Accelerator(cpu=True)
    anycomm.preflight(accelerator)
    adopted = members(accelerator)
    gathered = accelerator.gather(torch.tensor([accelerator.process_index])).tolist()
    accelerator.end_training()
    return adopted, gathered


def test_an_accelerator_of_two_processes(tmp_path):
    env = {**LOOPBACK, "MASTER_ADDR": "127.0.0.1"}
    expected = [(("torch-gloo", rank, [0, 1]), [0, 1]) for rank in range(2)]
    assert ranks.values(accelerated, 2, str(tmp_path / "store"), env=env) == expected


def test_an_accelerator_of_one_process():
    assert ranks.values(accelerated, 1, None) == [(("torch-gloo", 0, [0]), [0])]
