"""Which GPU a rank takes, and that it touches no other."""

import os

import numpy as np
import pytest

import anycomm
import ranks
import standin
from anycomm import _arrays
from anycomm.plugin import ArrayAdapter, ArrayInfo, Buffer, register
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


def in_a_cgroup(gpus):
    os.environ.update(STANDIN_CGROUP=gpus[ranks.my_rank()], CUDA_VISIBLE_DEVICES="0")
    return use(None)


def test_each_rank_may_see_its_own_gpu_under_the_same_number():
    assert ranks.values(in_a_cgroup, 2, ["2", "5"], env=standin.env()) == [("cuda:0", [2], [0])] * 2


def under_two_names():
    os.environ["CUDA_VISIBLE_DEVICES"] = ["1", "1,0"][ranks.my_rank()]
    with pytest.raises(anycomm.BackendUnavailableError, match="ranks 0, 1 would use one device"):
        use(None)
    os.environ.update(ANYCOMM_SHARE_GPU="1", NCCL_HOSTID="this host")
    return use(None)


def test_one_gpu_is_one_under_any_name_and_may_be_shared_whatever_is_exported():
    assert ranks.values(under_two_names, 2, env=standin.env()) == [("cuda:0", [2], [0])] * 2


def on_rocm():
    class Tensor:
        shape, dtype = (1,), "uint8"

        def __dlpack_device__(self):
            return 10, 0

        def __array__(self, dtype=None, copy=None):
            return np.zeros(1, "uint8")

    class Adapter(ArrayAdapter):
        def export(self, array):
            return None if type(array) is Tensor else array

        def empty(self, shape, dtype, device):
            return np.empty(shape, dtype)

    buffer = Buffer(8, 1, owner=None, device="cuda:0")
    before = buffer.__dlpack_device__()
    name = f"{Tensor.__module__}.{Tensor.__qualname__}"
    register(ArrayInfo("rocm", 1, Adapter, (name,), memory=("cuda",)))
    _arrays.describe(Tensor())
    return before, buffer.__dlpack_device__()


def test_buffers_are_labelled_as_rocms_where_the_arrays_are():
    assert ranks.values(on_rocm, 1) == [((2, 0), (10, 0))]


def test_a_world_of_one():
    assert ranks.values(use, 1, None, env=standin.env(1)) == [("cuda:0", [1], [0])]
