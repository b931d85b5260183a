"""The rules for containers that come before the backend. The conformance suite has the rest."""

import collections
import dataclasses
import enum
import gc
import json
import sys
import types
import weakref
from collections.abc import Mapping

import numpy as np
import pytest

import anycomm
import ranks
from anycomm import _outline
from anycomm._control.protocol import RANK_LIMIT
from shared_job import SHM_THEN_SLOW, Cases, assert_passed

case = Cases()
Point = collections.namedtuple("Point", "x y")


class Colour(enum.Enum):
    RED = 1
    BLUE = 2


class Frozen(Mapping):
    def __init__(self, items):
        self._items = items

    __getitem__ = property(lambda self: self._items.__getitem__)
    __iter__ = property(lambda self: self._items.__iter__)
    __len__ = property(lambda self: self._items.__len__)


class Unbuildable(Frozen):
    def __init__(self, *, items):
        self._items = items


class Labelled(list):
    pass


@case
def each_type_is_kept(comm):
    ordered, labelled = collections.OrderedDict(b=1, a=2), Labelled([1])
    ordered._metadata = labelled.label = "kept"
    for x in [
        collections.defaultdict(list, a=1),
        collections.UserDict(a=1),
        collections.Counter(a=1),
        types.MappingProxyType({"a": 1}),
        Frozen({"a": 1}),
    ]:
        got = comm.all_reduce([x])[0]
        assert type(got) is type(x) and dict(got) == {"a": 2} and x["a"] == 1
    got = comm.all_reduce((ordered, labelled, Point(1, None)))
    assert got == (collections.OrderedDict(b=2, a=4), [2], Point(2, None))
    assert got[0]._metadata == got[1].label == "kept" and type(got[2]) is Point
    assert comm.all_reduce(collections.defaultdict(list, a=1)).default_factory is list


@case
def a_type_that_cannot_be_rebuilt_works_only_in_place(comm):
    x = [Unbuildable(items={"a": np.ones(2)})]
    assert comm.all_reduce(x) is x and x[0]["a"].tolist() == [2, 2]
    with pytest.raises(TypeError, match=r"x\[0\] is a Unbuildable, which can't be rebuilt"):
        comm.all_gather(x)


@case
def equal_keys_match_whatever_their_types(comm):
    keys = [
        ["a", 1, 2, (1, "b"), None, Colour.RED, Colour.BLUE, b"a", 0.5, frozenset("xyz"), -1, -2],
        [np.str_("a"), True, np.int64(2), (1.0, "b"), None, *Colour, b"a", np.float32(0.5)],
    ]
    mine = [*keys[comm.rank], *keys[0][len(keys[comm.rank]) :]]
    pairs = [(key, 10**at) for at, key in enumerate(mine)]
    got = comm.all_reduce(dict(pairs[:: 1 - 2 * comm.rank]))
    assert got == {key: 2 * value for key, value in pairs}


@case
def the_container_may_change_while_the_call_is_in_flight(comm):
    for kind in (dict, collections.OrderedDict):
        metrics = kind(loss=1.0, parts=[1, 2])
        work = comm.all_reduce(metrics, async_op=True)
        metrics["parts"].clear()
        metrics.clear()
        metrics["other"] = 0
        assert work.wait() == {"loss": 2.0, "parts": [2, 4]}
        assert work.wait() is work.wait()


@case
def one_structure_serves_many_shapes(comm):
    for length in (*range(150), 3):  # more than are cached
        got = comm.all_reduce({"a": np.ones(length), f"key {length % 70}": np.ones(2, "i4")})
        assert got["a"].tolist() == [2] * length


@case
def what_is_past_a_limit_is_refused(comm):
    nest = np.ones(1)
    for _ in range(64):
        nest = [nest]
    assert comm.all_reduce(nest) is nest
    doubling = [None]
    for _ in range(60):
        doubling = [doubling, doubling]
    with pytest.raises(ValueError, match="past 1,000,000 items"):
        comm.all_reduce(doubling)
    with pytest.raises(TypeError, match=r"x\['n'\]: this int doesn't fit int64"):
        comm.all_reduce({"n": 2**63})
    assert comm.all_reduce([-(2**62), 2**62 - 1]) == [-(2**63), 2**63 - 2]


@case
def a_refusal_has_the_path(comm):
    box = dataclasses.make_dataclass("Box", ["x"])(np.ones(1))
    with pytest.raises(TypeError, match=r"x\['a'\]\.y: expected an array, got Box"):
        comm.all_reduce({"a": Point(1, box)})
    with pytest.raises(TypeError, match=r"sends\[1\]\[0\]: expected an array, got str"):
        comm.exchange([(1, 0), (["a"], 0)])
    with pytest.raises(ValueError, match=r"out\['a'\] is None, but x\['a'\] is an array"):
        comm.all_reduce({"a": 1}, out={"a": None})
    with pytest.raises(ValueError, match=r"out\[0\] is missing, but x\[0\] is an array"):
        comm.all_reduce([np.ones(1)], out=np.ones(1))
    with pytest.raises(TypeError, match=r"out\[0\] has dtype int64, but the result is float64"):
        comm.all_reduce([1.0], out=[1])
    with pytest.raises(ValueError, match="op is one of"):
        comm.all_reduce({}, "mean")


@case
def results_may_overlap_only_as_single_arrays_do(comm):
    a, b, square, peer = np.ones(4), np.ones(4), np.ones((2, 2)), 1 - comm.rank
    for call in [
        lambda: comm.all_reduce([square, square.T]),
        lambda: comm.all_reduce([square, square[0]]),
        lambda: comm.all_reduce([a, b], out=[b, a]),
        lambda: comm.all_reduce([a, b], out=[a, a]),
        lambda: comm.all_reduce([a, b], out=[square.reshape(4)] * 2),
        lambda: comm.irecv([a, a[1:]], peer),
        lambda: comm.exchange([([a], peer)], [([a], peer)]),
        lambda: comm.exchange([], [([a], peer), (a, peer)]),
    ]:
        with pytest.raises(ValueError, match="overlap in memory"):
            call()
    comm.all_reduce([square[:, 0], square[:, 1]])
    assert square.tolist() == [[2, 2], [2, 2]]
    assert comm.all_gather([a[:3], a[1:]])[1].shape == (2, 3)
    comm.all_reduce([a, b], out=[a, square.reshape(4)])
    assert (a.tolist(), b.tolist()) == ([2] * 4, [1] * 4)
    rows = [np.zeros((2, 3)), np.zeros((2, 20_000))]
    for each in rows:
        each[comm.rank] = comm.rank + 1
    comm.all_gather([each[comm.rank] for each in rows], out=rows)
    assert [each[:, -1].tolist() for each in rows] == [[1, 2], [1, 2]]


@case
def a_rank_may_be_its_own_peer(comm):
    x = {"small": np.arange(3), "large": np.arange(20_000), "n": 7, "also": np.arange(2)}
    out = {key: 0 * value for key, value in x.items()}
    (got,) = comm.exchange([(x, comm.rank)], [(out, comm.rank)])
    assert all(np.array_equal(got[key], value) for key, value in x.items())
    with pytest.raises(ValueError, match="could never return"):
        comm.send(x, comm.rank)


@case
def a_finished_call_keeps_no_leaf(comm):
    x = {"a": np.ones(3), "b": np.ones(3)}
    leaf = weakref.ref(x["a"])
    gc.disable()
    try:
        comm.all_reduce(x)
        comm.exchange([(x, 1 - comm.rank)], [({"a": np.ones(3), "b": np.ones(3)}, 1 - comm.rank)])
        del x
        assert leaf() is None
    finally:
        gc.enable()


@case
def a_known_structure_is_not_planned_again(comm):
    x, seen = {"a": [np.ones(3), 1.0], "b": np.ones(20_000, "f4")}, []
    comm.all_reduce(x)
    comm.all_reduce([1])
    sys.setprofile(
        lambda frame, event, _: event == "call" and seen.append(frame.f_code.co_filename)
    )
    comm.all_reduce(x)
    sys.setprofile(None)
    assert not [file for file in seen if "_containers" in file or comm.backend == "shm"]


@case
def a_torch_model_is_one_call(comm):
    import torch

    model = torch.nn.Sequential(torch.nn.Embedding(300, 100), torch.nn.Linear(100, 300))
    model[1].weight = model[0].weight
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.fill_(comm.rank + 1)
    loss = model(torch.tensor([0])).square().sum()
    state = model.state_dict()
    assert comm.all_reduce(state) is state
    assert all((parameter == 3).all() for parameter in model.parameters())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    rows = comm.all_gather(dict(model.named_parameters()))
    assert all(type(each) is torch.Tensor and not each.requires_grad for each in rows.values())
    largest = comm.all_reduce(torch.tensor([[1.0, 2.0]]).max(1), out=None)
    assert type(largest) is torch.return_types.max and largest.values.item() == 4


@case
def torch_leaves_are_read_by_their_values(comm):
    import torch

    z = torch.tensor([1 + 2j])
    got = comm.all_reduce([z.clone().conj(), z.clone().conj().imag, torch._neg_view(torch.ones(2))])
    assert [each.tolist() for each in got] == [[2 - 4j], [-4], [-2, -2]]
    freed = torch.ones(8)
    freed.untyped_storage().resize_(0)
    nested = torch.nested.nested_tensor([torch.ones(1)], layout=torch.jagged)
    for leaf in (freed, torch.ones(2, device="meta"), torch.ones(2).to_sparse(), nested):
        with pytest.raises(TypeError, match=r"x\[1\]: anycomm can't take"):
            comm.all_reduce([torch.ones(1), leaf])


def run_cases(backend):
    return case.run(backend)


@pytest.fixture(scope="module", params=SHM_THEN_SLOW)
def failures(request):
    return ranks.values(run_cases, 2, request.param, deadline=300)


@pytest.mark.parametrize("name", case)
def test_containers(failures, name):
    assert_passed(name, failures)


ONE = np.zeros(1)
DIFFERENCES = [
    (lambda odd: {"a": 0 if odd else 0.5}, "['a']: float64[] on rank 0, but int64[] on rank 2"),
    (lambda odd: [1, 1][odd:], "[1]: int64[] on rank 0, but missing on rank 2"),
    (lambda odd: {"a": [1] * odd}, "['a'][0]: missing on rank 0, but int64[] on rank 2"),
    (lambda odd: Point(1, None if odd else 1), ".y: int64[] on rank 0, but None on rank 2"),
    (lambda odd: [[1] if odd else 1], "[0]: int64[] on rank 0, but a container on rank 2"),
    (lambda odd: [ONE, ONE.copy() if odd else ONE], "[1]: float64[1] tied to [0] on rank 0, but"),
]


def mismatches():
    errors = []
    for make, _ in DIFFERENCES:
        with anycomm.init("shm") as comm, pytest.raises(anycomm.MismatchError) as caught:
            comm.all_reduce(make(comm.rank == 2))
        errors.append((str(caught.value), caught.value.ranks))
    return errors


def test_a_mismatch_names_the_first_leaf_and_the_odd_rank():
    for errors in ranks.values(mismatches, 3):
        for (text, blamed), (_, words) in zip(errors, DIFFERENCES, strict=True):
            assert f"first at {words}" in text and blamed == (2,)


def test_a_mismatch_with_itself_names_the_leaf():
    words = r"first at \['a'\]: int64\[\] in the send, but float64\[\] in the receive"
    with anycomm.init("shm") as comm, pytest.raises(anycomm.MismatchError, match=words):
        comm.exchange([({"a": 1}, 0)], [({"a": 0.0}, 0)])


def test_a_long_outline_is_cut_to_fit_and_what_is_cut_is_not_called_missing():
    whole = [(f"[{at}]", f"['é{at}']", "int8[]") for at in range(150_000)]
    cut = _outline.bounded(whole)
    assert 20_000 < len(cut) < len(whole) and len(json.dumps(cut)) < RANK_LIMIT
    assert _outline.first_difference(cut, _outline.bounded(whole[::-1])) is None
    changed = _outline.bounded([*whole[:9], ("[9]", "['é9']", "bool[]"), *whole[10:]])
    assert _outline.first_difference(cut, changed) == ("['é9']", "int8[]", "bool[]")
