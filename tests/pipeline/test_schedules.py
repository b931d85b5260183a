"""The three schedules, on a chain of stages that each multiply by their weight."""

import itertools
import math

import numpy as np
import pytest

import anycomm
import ranks
import standin
from anycomm import _arrays, pipeline

SCHEDULES = ("forward_only", "all_forward_all_backward", "one_forward_one_backward")
COUNTS = (0, 1, 2, 3, 7)


def run(stage, schedule, count, width, make):
    weight, calls, gradients = stage.rank + 2.0, [], []

    def forward(index, x):
        calls.append(f"F{index}")
        assert (x is None) == (stage.rank == 0)
        # Each microbatch has a length of its own.
        return make(weight * (np.full(width + index, index + 1.0) if x is None else host(x)))

    def backward(index, x, y, dy):
        calls.append(f"B{index}")
        assert (dy is None) == (stage.rank == stage.size - 1)
        assert y.shape == (width + index,) and (x is None or x.shape == y.shape)
        dx = weight * (np.full(y.shape, -index - 1.0) if dy is None else host(dy))
        gradients.append(dx[-1])
        return make(dx)

    host = _arrays.to_numpy
    callbacks = [forward] if schedule == "forward_only" else [forward, backward]
    outputs = getattr(pipeline, schedule)(stage, count, *callbacks)
    return " ".join(calls), [host(y)[-1] for y in outputs], gradients


def job(backend, sizes, width, arrays, check=None):
    found = {}
    with anycomm.init(backend, timeout=100, check=check) as world:

        def make(x):
            return _arrays.from_numpy(x, arrays, world.device)

        for size in sizes:
            if comm := world.split(0 if world.rank < size else None):
                peers = {max(comm.rank - 1, 0), min(comm.rank + 1, size - 1)}
                with comm, pipeline.Stage(comm, arrays=arrays, peers=peers) as stage:
                    for schedule, count in itertools.product(SCHEDULES, COUNTS):
                        found[size, schedule, count] = run(stage, schedule, count, width, make)
    return found


@pytest.fixture(scope="module")
def found():
    return ranks.values(job, 4, "shm", (1, 2, 3, 4), 1 << 18, "numpy")


def check(found, size, schedule, count):
    for rank in range(size):
        _, outputs, gradients = found[rank][size, schedule, count]
        inputs = range(1, count + 1)
        whole, onward = math.prod(range(2, size + 2)), math.prod(range(rank + 2, size + 2))
        assert outputs == [whole * x for x in inputs if rank == size - 1]
        assert gradients == [-onward * x for x in inputs if schedule != "forward_only"]


@pytest.mark.parametrize("count", COUNTS)
@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_outputs_and_gradients(found, size, schedule, count):
    check(found, size, schedule, count)


def test_the_order_of_the_passes(found):
    def orders(schedule):
        return [found[rank][3, schedule, 3][0] for rank in range(3)]

    assert orders("forward_only") == ["F0 F1 F2"] * 3
    assert orders("all_forward_all_backward") == ["F0 F1 F2 B0 B1 B2"] * 3
    assert orders("one_forward_one_backward") == [
        "F0 F1 F2 B0 B1 B2",
        "F0 F1 B0 F2 B1 B2",
        "F0 B0 F1 B1 F2 B2",
    ]


def test_1f1b_holds_few_microbatches(found):
    for rank in range(4):
        calls = found[rank][4, "one_forward_one_backward", 7][0].split()
        assert max(itertools.accumulate(1 if "F" in call else -1 for call in calls)) == 4 - rank


def test_on_simulated_nccl_with_every_check_on():
    found = ranks.values(job, 3, "cupy-nccl", (3,), 4, "cupy", True, env=standin.env())
    for schedule, count in itertools.product(SCHEDULES, COUNTS):
        check(found, 3, schedule, count)


def test_bad_arguments():
    with anycomm.init("shm") as comm, pipeline.Stage(comm, arrays="numpy") as stage:
        for args, error, text in [
            (([1, 2], print, print), TypeError, "their number"),
            ((-1, print, print), ValueError, "negative"),
            ((1, None, print), TypeError, "forward must be callable"),
            ((1, print, None), TypeError, "backward must be callable"),
        ]:
            with pytest.raises(error, match=text):
                pipeline.one_forward_one_backward(stage, *args)
        stage.activations.append(np.zeros(1))
        with pytest.raises(RuntimeError, match="idle stage"):
            pipeline.forward_only(stage, 1, print)


def forgets_the_gradient():
    with anycomm.init("shm", timeout=60) as comm, pipeline.Stage(comm, arrays="numpy") as stage:
        pipeline.one_forward_one_backward(stage, 2, lambda *_: np.ones(1), lambda *_: None)


def test_a_callbacks_mistake_ends_every_stage():
    first, last = ranks.run(forgets_the_gradient, 2)
    assert first.status and last.status
    assert "TypeError: backward gave None for microbatch 0" in last.output
    assert "RemoteError" in first.output
