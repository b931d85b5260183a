import os
import time
from types import SimpleNamespace

import numpy as np
import pytest

import anycomm
import ranks
from launched import attempt

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"}


def members(obj):
    with anycomm.adopt(obj, timeout=60) as comm:
        return comm.backend, comm.rank, comm.all_gather_object(ranks.my_rank())


def join(file):
    import torch.distributed as dist

    rank, size = ranks.my_rank(), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", f"file://{file}", rank=rank, world_size=size)


def calls_during(function, **groups):
    """How many collectives Gloo itself has counted on each group."""
    before = {name: group._get_sequence_number_for_group() for name, group in groups.items()}
    function()
    return {name: groups[name]._get_sequence_number_for_group() - n for name, n in before.items()}


class Context(SimpleNamespace):
    @property
    def model(self):
        raise AssertionError("preflight read a property that is no group")


def preflights():
    """Overlapping groups, held in every way and under names that would order them differently."""
    import torch
    import torch.distributed as dist

    rank, world = dist.get_rank(), dist.new_group()
    pairs = [dist.new_group([first, (first + 1) % 3]) for first in range(3)]
    twin, unheld = dist.new_group(), dist.new_group()
    mine = {"a_pg": pairs[rank], "b_pg": pairs[rank - 1], "world_pg": world}
    context = Context(**mine, alias_pg=world, others={"all": pairs, (0, 1, 2): twin}, size=3)
    found = {
        "calls": calls_during(lambda: anycomm.preflight(context), **mine, twin=twin, unheld=unheld)
    }
    if rank < 2:  # the other groups need rank 2, which is not in this context's world
        part = Context(world_pg=pairs[0], pairs=pairs, twin=twin)
        found["part"] = calls_during(lambda: anycomm.preflight(part), pair=pairs[0], twin=twin)
    dist.barrier()
    context = Context(world_pg=world, tp_pg=None if rank == 2 else pairs[1])
    began = time.monotonic()
    found["missing"] = attempt(anycomm.preflight, context, timeout=3), time.monotonic() - began
    if rank == 2:  # which lets rank 1's thread go
        ids = list(torch.zeros(3, 4, dtype=torch.uint8))
        dist.all_gather(ids[:2], ids[2], pairs[1])
    dist.barrier()
    return found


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
    found |= preflights()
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


def test_preflight_gathers_and_passes_a_barrier_on_every_group_of_a_context(found):
    meeting = 2  # the gathers by which `adopt` finds the ranks
    expected = {"a_pg": 2, "b_pg": 2, "world_pg": meeting + 2, "twin": 2, "unheld": 0}
    assert [rank["calls"] for rank in found] == [expected] * 3
    assert [rank["part"] for rank in found[:2]] == [{"pair": meeting + 2, "twin": 0}] * 2


def test_preflight_names_the_group_that_a_rank_is_missing_from(found):
    for (kind, at_fault, text), seconds in (rank["missing"] for rank in found):
        assert (kind, at_fault) == ("CommTimeoutError", [2])
        assert "the gather on the group tp_pg of ranks 1, 2: the object that rank 2 gave" in text
        assert seconds < 3 + 10


def goes_wrong_in_a_group(file, how):
    import torch.distributed as dist

    join(file)
    rank, pair = dist.get_rank(), dist.new_group([1, 2])
    if rank == 2 and how == "stuck":
        dist.barrier(pair, async_op=True)  # never matched, so its later calls pair with nothing
    if rank == 2 and how == "absent":
        time.sleep(12)
        return
    context = Context(world_pg=dist.group.WORLD, pp_pg=pair)
    anycomm.preflight(context, timeout=8)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "words"),
    [
        ("stuck", "the group pp_pg of ranks 1, 2"),
        ("absent", "the group world_pg of ranks 0-2"),
    ],
)
def test_preflight_names_the_group_that_never_answers(tmp_path, how, words):
    outcomes = ranks.run(goes_wrong_in_a_group, 3, str(tmp_path / "store"), how, env=LOOPBACK)
    for outcome in outcomes[:2]:
        assert "CommTimeoutError" in outcome.output and words in outcome.output
        assert outcome.status == 1


def accelerated(file):
    import torch
    from accelerate import Accelerator

    if file:
        join(file)  # Accelerate's own store would listen on every interface
    else:
        del os.environ["LOCAL_RANK"]  # as with no launcher
    accelerator = Accelerator(cpu=True)
    groups = {}
    if file:  # as the Accelerator does on GPUs; it takes no parallelism on CPUs
        apart = torch.distributed.device_mesh.DeviceMesh.from_group(
            torch.distributed.new_group(), "cpu"
        )
        accelerator.state.device_mesh = apart
        groups = {"world": torch.distributed.group.WORLD, "apart": apart.get_group()}
    calls = calls_during(lambda: anycomm.preflight(accelerator), **groups)
    assert calls == ({"world": 4, "apart": 2} if file else {})
    adopted = members(accelerator)
    gathered = accelerator.gather(torch.tensor([accelerator.process_index])).tolist()
    accelerator.end_training()
    return adopted, gathered


def test_an_accelerator_of_two_processes(tmp_path):
    env = {**LOOPBACK, "MASTER_ADDR": "127.0.0.1"}
    expected = [(("torch-gloo", rank, [0, 1]), [0, 1]) for rank in range(2)]
    assert ranks.values(accelerated, 2, str(tmp_path / "store"), env=env) == expected


def with_a_mesh(file):
    from accelerate import Accelerator, ParallelismConfig

    join(file)
    accelerator = Accelerator(cpu=True)
    mesh = ParallelismConfig(dp_replicate_size=2, dp_shard_size=2).get_device_mesh("cpu")
    accelerator.state.device_mesh = mesh
    groups = {name: mesh[name].get_group() for name in ("dp_replicate", "dp_shard", "dp_shard_cp")}
    calls = calls_during(lambda: anycomm.preflight(accelerator), **groups)
    accelerator.end_training()
    return calls


@pytest.mark.slow
def test_preflight_warms_an_accelerators_mesh_and_its_flattened_dimensions(tmp_path):
    env = {**LOOPBACK, "MASTER_ADDR": "127.0.0.1"}
    expected = {"dp_replicate": 2, "dp_shard": 2, "dp_shard_cp": 2}
    assert ranks.values(with_a_mesh, 4, str(tmp_path / "store"), env=env) == [expected] * 4


def test_an_accelerator_of_one_process():
    assert ranks.values(accelerated, 1, None) == [(("torch-gloo", 0, [0]), [0])]
