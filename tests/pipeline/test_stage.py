"""A stage's queues, headers and errors."""

import time
from itertools import takewhile

import numpy as np
import pytest

import anycomm
import ranks
from anycomm._core import call_log
from anycomm._dtypes import DTYPES, numpy_dtype
from anycomm.pipeline import Spec, Stage

SPEC = Spec((2, 3), "float32")
X = np.arange(6, dtype="float32").reshape(2, 3)


@pytest.fixture
def alone():
    with anycomm.init("shm") as comm:
        yield comm


@pytest.mark.parametrize("dtype", ["float32", np.float32, np.dtype("float32"), "torch.float32"])
def test_a_spec_takes_any_spelling(dtype):
    assert Spec([np.int64(2), 3], dtype) == SPEC


@pytest.mark.parametrize(
    ("args", "error", "text"),
    [
        ((3, "int8"), TypeError, "sequence of integers"),
        (([-1], "int8"), ValueError, "negative"),
        (([1], "float"), TypeError, "use one of"),
        (([1], "int8", True), ValueError, "can't require"),
    ],
)
def test_a_bad_spec(args, error, text):
    with pytest.raises(error, match=text):
        Spec(*args)


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"arrays": "jax?"}, ValueError, "jax"),
        ({"device": "gpu"}, ValueError, "cuda:0"),
        ({"peers": [1]}, ValueError, "from 0 to 0"),
        ({"inputs": SPEC}, TypeError, "maps ranks to Specs"),
        ({"outputs": {0: SPEC}}, anycomm.MismatchError, "both ends"),
    ],
)
def test_bad_options(alone, options, error, text):
    with pytest.raises(error, match=text):
        Stage(alone, **{"arrays": "numpy", **options})


def test_a_refused_call_loses_nothing(alone):
    stage = Stage(alone, arrays="numpy", inputs={0: SPEC}, outputs={0: SPEC})
    with pytest.raises(RuntimeError, match="nothing queued"):
        stage.run_communication()
    stage.queue_activation(X, 0)
    refused = [
        (lambda: stage.queue_gradient(X.T, 0), ValueError, r"float32\[3, 2\].*float32\[2, 3\]"),
        (lambda: stage.queue_gradient(None, 0), TypeError, "NoneType"),
        (lambda: stage.expect_gradient(1), ValueError, "src must be a rank"),
        (lambda: stage.queue_activation(X, "0"), TypeError, "dst must be a rank"),
        (lambda: stage.run_communication(timeout=-1), ValueError, "timeout"),
        (stage.run_communication, ValueError, "wait for itself"),
        (stage.close, RuntimeError, r"activations to ranks \[0\]"),
    ]
    for call, error, text in refused:
        with pytest.raises(error, match=text):
            call()
    assert stage.queued == 1
    stage.expect_activation(0)
    stage.run_communication()
    stage.close()
    stage.close()
    assert (stage.activations[0] == X).all() and stage.activations[0] is not X
    with pytest.raises(ValueError, match="closed"):
        stage.expect_activation(0)
    alone.barrier()


def samples():
    yield from (np.ones((1, 2)).astype(numpy_dtype(dtype)) for dtype in DTYPES)
    yield from (np.array(2.5), np.zeros((3, 0), "int8"), X.T, X[::-1], np.ones((1,) * 12))


def pair():
    with anycomm.init("shm", timeout=60) as comm:
        peer, found = 1 - comm.rank, {}
        theirs = comm.irecv(np.zeros(1), peer)  # the user's own traffic never meets a stage's
        with Stage(comm, arrays="numpy") as stage:
            for x in samples():
                stage.queue_activation(x, peer)
                stage.expect_activation(peer)
            stage.queue_gradient(X + comm.rank, peer)
            stage.expect_gradient(peer)
            stage.run_communication()
            found["one step"] = len(stage.activations), len(stage.gradients), stage.queued
            while stage.queued:
                stage.run_communication()
            found["arrived"] = list(stage.activations), stage.gradients[0]
        comm.send(np.ones(1), peer)
        assert theirs.wait() == 1

        found["disagreements"] = []
        for outputs, inputs in [
            ({1: SPEC}, {}),
            ({}, {0: SPEC}),
            ({1: SPEC}, {0: Spec((3, 2), "float32")}),
            ({1: SPEC}, {0: Spec((2, 3), "float32", True)}),
        ]:
            with pytest.raises(anycomm.MismatchError) as caught:
                Stage(
                    comm,
                    arrays="numpy",
                    **({"inputs": inputs} if peer == 0 else {"outputs": outputs}),
                )
            found["disagreements"].append(caught.value)
        with pytest.raises(anycomm.MismatchError, match="not the reverse"):
            Stage(comm, arrays="numpy", peers=[1])
        with (
            Stage(comm, arrays="numpy", peers=[]) as stage,
            pytest.raises(ValueError, match="peers"),
        ):
            stage.expect_activation(peer)

        found["messages"] = [messages_in_a_step(comm, links) for links in (None, {peer: SPEC})]
        return found


def messages_in_a_step(comm, links):
    with Stage(comm, arrays="numpy", inputs=links, outputs=links) as stage:
        stage.queue_activation(X, 1 - comm.rank)
        stage.expect_activation(1 - comm.rank)
        stage.run_communication()
        assert (stage.activations[0] == X).all()
        return len(list(takewhile(lambda call: call.peer >= 0, reversed(call_log.recent()))))


@pytest.fixture(scope="module")
def found():
    return ranks.values(pair, 2)


def test_a_step_moves_the_next_of_each_queue(found):
    assert [f["one step"] for f in found] == [(1, 1, 2 * len(list(samples())) - 2)] * 2


def test_shape_and_dtype_travel(found):
    for rank, (activations, gradient) in enumerate(f["arrived"] for f in found):
        for got, sent in zip(activations, samples(), strict=True):
            np.testing.assert_array_equal(got, sent, strict=True)
        assert (gradient == X + 1 - rank).all()


def test_a_declared_link_sends_no_header(found):
    assert [f["messages"] for f in found] == [[4, 2]] * 2


def test_ends_that_declare_differently_get_an_error(found):
    for errors in (f["disagreements"] for f in found):
        assert [error.ranks for error in errors] == [(0, 1)] * 4
        assert "float32[2, 3] as its output to rank 1, which declares nothing" in str(errors[0])


def failures():
    found = {}
    with (
        pytest.raises((RuntimeError, anycomm.CommError)) as caught,
        anycomm.init("shm", timeout=60) as comm,
        Stage(comm, arrays="numpy") as stage,
    ):
        if comm.rank == 0:
            stage.queue_activation(X, 1)
        else:
            stage.expect_activation(0)
            stage.run_communication()
    found["left queued"] = caught.value

    with anycomm.init("shm", timeout=60) as comm, Stage(comm, arrays="numpy") as stage:
        stage.expect_gradient(1 - comm.rank)
        time.sleep(comm.rank / 10)
        for attempt in ("first", "again"):
            with pytest.raises(anycomm.CommError) as caught:
                stage.run_communication(timeout=60 if comm.rank else 0.5)
            found[attempt] = caught.value
    return found


def test_failures_reach_the_peer():
    zero, one = ranks.values(failures, 2)
    assert type(zero["left queued"]) is RuntimeError
    assert isinstance(one["left queued"], anycomm.RemoteError)
    assert "transfers queued" in str(one["left queued"])
    for attempt in ("first", "again"):
        assert isinstance(zero[attempt], anycomm.CommTimeoutError) and 1 in zero[attempt].ranks


def frameworks():
    import sys

    from anycomm import _arrays

    rank = ranks.my_rank()
    name, peer, found = ("torch", "paddle")[rank], 1 - rank, []
    adapter = _arrays.adapter_named(name)
    with anycomm.init("shm", timeout=60) as comm:
        for links in (None, {peer: Spec([2], "bfloat16", True)}):
            x = _arrays.from_numpy(np.array([rank, 0.5], numpy_dtype("bfloat16")), name, "cpu")
            with Stage(comm, arrays=name, inputs=links, outputs=links) as stage:
                stage.queue_gradient(x.clone(), peer)
                adapter.require_grad(x)
                stage.queue_activation(x, peer)
                stage.expect_gradient(peer)
                stage.expect_activation(peer)
                stage.run_communication()
            y, dy = stage.activations[0], stage.gradients[0]
            assert _arrays.framework_of(y) == name and y.is_leaf and y.dtype == x.dtype
            found.append((_arrays.to_numpy(y).tolist(), y.requires_grad, dy.requires_grad))
    return found, ("torch", "paddle")[peer] in sys.modules


def test_requires_grad_travels_between_frameworks():
    expected = [([([1 - rank, 0.5], True, False)] * 2, False) for rank in range(2)]
    assert ranks.values(frameworks, 2) == expected
