"""The torch plugin on two hosts, made of network namespaces."""

import os

import pytest

import anycomm
import anycomm_torch
import launched
from hosts import CABLE, NAMES, cluster
from plugins.torch.test_distributed import CASES, tour


def spanning():
    import torch
    import torch.distributed as dist

    anycomm_torch.register()
    dist.init_process_group("anycomm")
    rank = dist.get_rank()
    alone = [dist.new_group([member]) for member in range(2)][rank]
    backends = [group.communicator.backend for group in (dist.group.WORLD, alone)]
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    model(torch.tensor([2.0 + 2 * rank])).backward()

    os.environ["GLOO_SOCKET_IFNAME"] = "absent0"
    with pytest.raises(anycomm.CommError, match="absent0"):
        anycomm.adopt(dist.group.WORLD)
    dist.destroy_process_group()
    return [backends, model.module.weight.grad.item()]


def test_a_group_across_hosts_runs_on_gloo_and_obeys_its_interface_variable():
    job = {"WORLD_SIZE": 2, "MASTER_ADDR": NAMES[0], "MASTER_PORT": 29500}
    with cluster() as hosts:
        lines = [[*hosts.on(rank), *launched.python(RANK=rank, **job)] for rank in range(2)]
        assert launched.values(lines, spanning) == [[["torch-gloo", "shm"], 3.0]] * 2


def unlike_gloo(file):
    found = tour(file, "anycomm")
    return [case for case in CASES if found[case][0] != [found[case][1]] * 2]


@pytest.mark.slow
def test_every_call_gives_what_gloo_gives_across_hosts(tmp_path):
    with cluster() as hosts:
        lines, env = hosts.plain([0, 0, 1]), {"GLOO_SOCKET_IFNAME": CABLE}
        assert launched.values(lines, unlike_gloo, str(tmp_path / "store"), env=env) == [[]] * 3
