"""Stages that pass containers, on a host backend and on simulated NCCL."""

from collections import OrderedDict, namedtuple

import numpy as np
import pytest

import anycomm
import ranks
import standin
from anycomm import _arrays
from anycomm._containers.tree import Tree
from anycomm.pipeline import Spec, Stage, one_forward_one_backward

Batch = namedtuple("Batch", "hidden mask")
DECLARED = {"hidden": Spec((2, 4), "float32", True), "mask": Spec((2, 1), "bool"), "extra": None}


def train(declared):
    import torch

    def layer(weight, x):
        hidden = torch.tanh(x["hidden"] @ weight) * x["mask"]
        return {"mask": x["mask"], "hidden": hidden, "extra": None}

    def inputs(microbatch):
        hidden = torch.arange(8.0).reshape(2, 4) / (8 + microbatch)
        return {"hidden": hidden, "mask": torch.tensor([[True], [microbatch % 2 == 0]])}

    def forward(microbatch, x):
        assert x is None or (x["hidden"].requires_grad and not x["mask"].requires_grad)
        return layer(weights[comm.rank], x or inputs(microbatch))

    def backward(microbatch, x, y, dy):
        assert dy is None or dy.get("mask") is None
        y["hidden"].backward(dy["hidden"] if dy else torch.ones(2, 4))
        if x is not None:  # either way of saying that the mask has none
            return {"hidden": x["hidden"].grad} | ({"mask": None} if microbatch % 2 else {})

    weights = [(torch.eye(4) + 0.1 * at).requires_grad_() for at in range(3)]
    with anycomm.init("shm") as comm:
        links = {
            name: {peer: DECLARED} if declared and 0 <= peer < 3 else None
            for name, peer in (("inputs", comm.rank - 1), ("outputs", comm.rank + 1))
        }
        with Stage(comm, arrays="torch", **links) as stage:
            one_forward_one_backward(stage, 4, forward, backward)
    found, weights[comm.rank].grad = weights[comm.rank].grad, None
    for microbatch in range(4):
        x = inputs(microbatch)
        for weight in weights:
            x = layer(weight, x)
        x["hidden"].sum().backward()
    torch.testing.assert_close(found, weights[comm.rank].grad)


def train_both_ways():
    train(False)
    train(True)


@pytest.mark.slow
def test_hidden_states_with_their_mask_train_as_one_process_does():
    ranks.values(train_both_ways, 3)


def payloads(rank):
    row = np.arange(3, dtype="f4") + rank
    yield from [OrderedDict(b=row, a=[None, rank, 0.5, np.float32(2)], c=(row > 1, {}))] * 2
    yield row
    yield {f"a rather long key, number {at}": row[: at % 4] for at in range(300)}
    yield [np.full(100_000, rank), row]


def passing(backend, framework):
    def converted(x, function):
        tree = Tree(x, "x")
        return tree.rebuild([function(it) if np.ndim(it) else it for it in tree.leaves])

    with anycomm.init(backend) as comm, Stage(comm, arrays=framework) as stage:
        for peer in (1 - comm.rank, comm.rank):
            for x, expected in zip(payloads(comm.rank), payloads(peer), strict=True):
                x = converted(x, lambda it: _arrays.from_numpy(it, framework, comm.device))
                stage.queue_activation(x, peer)
                stage.expect_activation(peer)
                stage.run_communication()
                got = converted(stage.activations.popleft(), _arrays.to_numpy)
                assert repr(got) == repr(expected)


def test_types_scalars_and_changing_structures_arrive():
    ranks.values(passing, 2, "shm", "numpy")


def test_they_arrive_on_nccl():
    ranks.values(passing, 2, "cupy-nccl", "cupy", env=standin.env())


def test_a_named_tuple_keeps_its_type():
    with anycomm.init("shm") as comm:
        with Stage(comm, arrays="numpy") as stage:
            stage.queue_activation(Batch(np.ones(2), None), 0)
            stage.expect_activation(0)
            stage.run_communication()
        assert type(stage.activations[0]) is Batch


def mistakes():
    hidden, mask = np.ones((2, 4), "f4"), np.ones((2, 1), bool)
    with anycomm.init("shm") as comm:
        peer = 1 - comm.rank
        other = DECLARED | {"mask": Spec((2, 2), "bool")}
        with pytest.raises(anycomm.MismatchError, match=r"bool\[2, 1\] as its output\['mask'\]"):
            Stage(comm, arrays="numpy", outputs={peer: DECLARED}, inputs={peer: other})
        with Stage(
            comm, arrays="numpy", outputs={peer: DECLARED}, inputs={peer: DECLARED}
        ) as stage:
            with pytest.raises(ValueError, match=r"activation\['mask'\] for rank . is missing"):
                stage.queue_activation({"hidden": hidden, "extra": None}, peer)
            with pytest.raises(
                ValueError, match=r"gradient\['hidden'\] for rank . is bool\[2, 1\]"
            ):
                stage.queue_gradient({"hidden": mask}, peer)
            with pytest.raises(ValueError, match=r"gradient\['other'\] .* declared as missing"):
                stage.queue_gradient({"other": mask}, peer)
        with Stage(comm, arrays="numpy") as stage:
            with pytest.raises(TypeError, match=r"x\['a'\]: expected an array, got str"):
                stage.queue_activation({"a": "text"}, peer)
            with pytest.raises(TypeError, match="can't reach another stage"):
                stage.queue_activation(namedtuple("Local", "a")(mask), peer)
            with pytest.raises(ValueError, match="a pipeline's header holds 65536"):
                stage.queue_activation([mask] * 5000, peer)


def test_mistakes_are_refused_with_their_path():
    ranks.values(mistakes, 2)
