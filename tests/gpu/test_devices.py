"""Which GPU a rank takes, and that it touches no other."""

import os

import pytest

import anycomm
import ranks
import standin
from gpu.cases import device, values


def use(name):
    with anycomm.init("cupy-nccl", device=name, timeout=90) as comm:
        total = values(comm.all_reduce(device([1])))
        comm.all_gather_object(device([1]))
        return comm.device, total, standin.contexts()


def choose():
    rank = ranks.my_rank()
    named = use(f"cuda:{3 - rank}")
    with pytest.raises((ValueError, anycomm.BackendUnavailableError), match="cuda:4"):
        use("cuda:4" if rank else "cuda:0")
    with pytest.raises((ValueError, anycomm.BackendUnavailableError), match="ANYCOMM_SHARE_GPU"):
        use("cuda:3")
    return named, use(None)[0]


def test_a_named_device_else_the_local_ranks():
    assert ranks.values(choose, 2, env=standin.env(4)) == [
        (("cuda:3", [2], [3]), "cuda:0"),
        (("cuda:2", [2], [2]), "cuda:1"),
    ]


def crowd():
    with pytest.raises(anycomm.BackendUnavailableError, match="ANYCOMM_SHARE_GPU"):
        use(None)
    os.environ["ANYCOMM_SHARE_GPU"] = "1"
    return use(None)


def test_more_ranks_than_gpus_need_the_option():
    assert ranks.values(crowd, 3, env=standin.env(2)) == [
        (f"cuda:{index}", [3], [index]) for index in (0, 1, 0)
    ]


def see_one():
    os.environ["CUDA_VISIBLE_DEVICES"] = str(ranks.my_rank())
    return use(None)


def test_a_scheduler_may_show_each_rank_one_gpu():
    assert ranks.values(see_one, 2, env=standin.env(2)) == [("cuda:0", [2], [0])] * 2


def test_a_world_of_one():
    assert ranks.values(use, 1, None, env=standin.env(1)) == [("cuda:0", [1], [0])]
