"""Where objects differ from pickle on purpose, and what that saves. One job runs every case."""

import collections
import datetime
import enum
import operator
import pickle
import tracemalloc

import numpy as np
import pytest

import ranks
from objects.samples import Pair, Record, Stateful
from shared_job import Cases, assert_passed

case = Cases()
MIB = 1 << 20


def theirs(comm, obj, **options):
    return comm.all_gather_object(obj, **options)[1 - comm.rank]


def memory_to_send(comm, obj):
    """The most that the sender allocates."""
    if comm.rank:
        comm.recv_object(0)
        return 0
    tracemalloc.start()
    try:
        comm.send_object(obj, 1)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@case
def large_arrays_in_ordinary_containers_are_not_copied(comm, torch, paddle):
    def large():
        return np.zeros((1024, 1024), "f4")

    def hook():
        return Stateful(np.zeros(2), 1, [])

    tensor = torch.zeros(2, 8, 256, 256).to(memory_format=torch.channels_last)
    held = [{"a": large()}, Record([large().T]), Pair(large(), tensor), torch.nn.Linear(999, 999)]
    harmless = [collections.OrderedDict(a=large()), datetime.date.today(), enum.STRICT]
    assert memory_to_send(comm, [hook(), held, harmless, hook()]) < MIB


@case
def what_the_last_hook_gives_is_not_copied(comm, torch, paddle):
    def holder():
        return Stateful(np.zeros(2), 1, [np.zeros(4 * MIB, "u1")])

    assert memory_to_send(comm, holder()) < MIB
    assert memory_to_send(comm, [holder(), holder()]) // MIB == (0 if comm.rank else 4)


@case
def a_view_leaves_its_base_behind(comm, torch, paddle):
    base = torch.arange(240.0).reshape(2, 6, 4, 5).to(memory_format=torch.channels_last)
    sent = [base[1], base[:, :3], base[0, 0, 0].expand(3, 5), base.contiguous()[..., ::2]]
    got = theirs(comm, sent)
    assert all(map(torch.equal, got, sent))
    assert [x.untyped_storage().nbytes() for x in got] == [x.nbytes for x in sent]
    assert [x.stride() for x in got] == [(1, 30, 6), (60, 1, 15, 3), (5, 1), (72, 12, 3, 1)]


@case
def tensors_on_one_storage_arrive_apart(comm, torch, paddle):
    base = torch.zeros(6)
    whole, again, part = theirs(comm, [base, base, base[2:]])
    whole += 1
    assert again is whole and not part.any()


@case
def a_large_buffer_can_be_resized_as_it_is_unpickled(comm, torch, paddle):
    class Growing:
        def __reduce__(self):
            return operator.iadd, (pickle.PickleBuffer(bytearray(MIB)), b"end")

    assert theirs(comm, Growing()) == bytes(MIB) + b"end"


@case
def lazy_bits_are_resolved(comm, torch, paddle):
    adjoint = (torch.arange(6.0).reshape(2, 3) * 1j).mH
    conjugate, negative = theirs(comm, [adjoint, adjoint.imag])
    assert not conjugate.is_conj() and not negative.is_neg()
    assert torch.equal(conjugate, adjoint) and torch.equal(negative, adjoint.imag)


@case
def another_framework_gets_the_values_in_any_order(comm, torch, paddle):
    kinds = {"numpy": np.ndarray, "torch": torch.Tensor, "paddle": paddle.Tensor}
    for length in (4, 5000):
        values = np.arange(6.0 * length).reshape(2, 3, length).transpose(1, 2, 0)
        tagged = values.view(np.dtype("f8", metadata={"unit": "m"}))
        sent = [values, tagged, torch.from_numpy(values).requires_grad_()]
        for name, kind in kinds.items():
            got = theirs(comm, sent, arrays=name)
            assert all(type(x) is kind and x.tolist() == values.tolist() for x in got)
            if name == "numpy":
                assert got[2].strides == values.strides and got[2].flags.owndata
            else:
                assert [x.requires_grad for x in got] == [False, False, True]


@case
def another_framework_leaves_the_parts_of_an_array_alone(comm, torch, paddle):
    sent = [torch.nn.Parameter(torch.ones(2)), torch.eye(2).to_sparse(), torch.ones(2)]
    parameter, sparse, plain = theirs(comm, sent, arrays="numpy")
    assert type(parameter) is torch.nn.Parameter and parameter.tolist() == [1, 1]
    assert sparse.to_dense().tolist() == [[1, 0], [0, 1]]
    assert type(plain) is np.ndarray


def run_cases():
    import paddle
    import torch

    return case.run("shm", torch, paddle)


@pytest.fixture(scope="module")
def failures():
    return ranks.values(run_cases, 2)


@pytest.mark.parametrize("name", case)
def test_objects(failures, name):
    assert_passed(name, failures)
