"""The generic algorithms on simulated ranks, with rounds, bytes and scratch memory counted."""

import math
from collections import defaultdict, deque

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from anycomm._algorithms import moving, reducing, routing
from anycomm._core.buffer import copy
from anycomm._core.drivers import Context, Driver
from anycomm._core.staging import Memory
from anycomm._core.view import view_of
from anycomm._device import CPU
from anycomm._dtypes import numpy_dtype
from anycomm.harness.operations import OPERATIONS, Where
from anycomm.plugin import Backend

COLLECTIVES = [name for name in OPERATIONS if name in routing.GENERIC]


class Round:
    def __init__(self, rank, left):
        self.rank, self.left, self.depth = rank, left, rank.depth + 1
        self.start = self.depth

    def done(self):
        if not self.left:
            self.rank.depth = self.depth
        return not self.left


class Scratch(Memory):
    nbytes = 0

    def allocate(self, nbytes):
        self.nbytes += nbytes
        return super().allocate(nbytes)


class Simulated(Backend):
    """Sends are unbuffered. `depth` is the longest chain of rounds that leads here."""

    def __init__(self, rank, size, wires):
        super().__init__(rank, size, CPU, None)
        self.wires = wires
        self.depth = self.sent = self.received = self.posts = 0
        self.scratch = Scratch()

    def post(self, sends, recvs, stream):
        batch = Round(self, len(sends) + len(recvs))
        self.posts += 1
        self.sent += sum(data.nbytes for data, _ in sends)
        self.received += sum(data.nbytes for data, _ in recvs)
        for end, transfers in enumerate((sends, recvs)):
            for data, peer in transfers:
                assert data.nbytes and peer != self.rank and data.dtype == "uint8"
                wire = self.wires[(peer, self.rank) if end else (self.rank, peer)]
                wire[end].append((data, batch))
                if all(wire):
                    (source, sender), (target, receiver) = (queue.popleft() for queue in wire)
                    copy(target, source)
                    receiver.depth = max(receiver.depth, sender.start)
                    sender.left -= 1
                    receiver.left -= 1
        return batch


def simulate(size, op, buffers, reduction=None, root=-1):
    wires = defaultdict(lambda: (deque(), deque()))
    world = [Simulated(rank, size, wires) for rank in range(size)]
    running = [
        Context.of(Driver(rank, routing), rank.scratch).collective(op, *own, reduction, root)
        for rank, own in zip(world, buffers, strict=True)
    ]
    while any(running):
        before = sum(rank.posts for rank in world), running
        running = [steps for steps in running if steps and not steps.done()]
        assert (sum(rank.posts for rank in world), running) != before, "deadlock"
    assert not any(queue for wire in wires.values() for queue in wire)
    return world


def run(name, size, count, dtype="int32", reduction="sum", root=0, scale=1):
    """Check one collective against the oracle; give the ranks and S."""
    op = OPERATIONS[name]
    shape = op.input_shape((count,), size)
    base = np.random.default_rng(size).integers(0, 9, shape, "uint8").astype(numpy_dtype(dtype))
    inputs = [(base + rank % 7) * scale for rank in range(size)]
    inputs = [x.astype(base.dtype, copy=False) for x in inputs]
    given_inputs = [x.copy() for x in inputs]
    outs = [np.zeros(op.output_shape((count,), size), base.dtype) for _ in range(size)]
    buffers, dtype = [], dtype if op.reduces else "uint8"
    for rank, (x, out) in enumerate(zip(given_inputs, outs, strict=True)):
        x = None if op.root_input and rank != root else view_of(x).buffer.view(dtype)
        out = None if op.root_output and rank != root else view_of(out).buffer.view(dtype)
        buffers.append([x, None if op.in_place and x else out])
    world = simulate(
        size, name, buffers, reduction if op.reduces else None, root if op.rooted else -1
    )
    for rank in sorted({0, 1 % size, size // 2, size - 1, root} if size > 20 else range(size)):
        expected = op.expected(inputs, Where(rank, size, reduction, root))
        if expected is not None and not (op.in_place and rank == root):
            np.testing.assert_array_equal(outs[rank], expected)
    assert all(np.array_equal(*pair) for pair in zip(inputs, given_inputs, strict=True))
    return world, count * base.itemsize * op.blocks(size)


@pytest.mark.parametrize("size", [64, 257])
@pytest.mark.parametrize("name", COLLECTIVES)
def test_small_messages_take_logarithmic_rounds(name, size):
    world, _ = run(name, size, 2, root=5)
    assert max(rank.depth for rank in world) <= math.ceil(math.log2(size)) + 1


@pytest.mark.parametrize("size", [64, 257])
def test_a_barrier_takes_logarithmic_rounds(size):
    world = simulate(size, "barrier", [[None, None]] * size)
    assert {rank.depth for rank in world} == {math.ceil(math.log2(size))}


@pytest.mark.parametrize("size", [64, 257])
@pytest.mark.parametrize("name", COLLECTIVES)
def test_large_messages_move_no_more_than_they_must(name, size):
    op = OPERATIONS[name]
    world, nbytes = run(name, size, 300 * size // op.blocks(size), root=5)
    # A reduce's root takes in its share of the reduction, and then the result.
    least = nbytes * (2 if name == "reduce" else op.bus_factor(size))
    assert max(max(rank.sent, rank.received) for rank in world) <= least * 1.001


@pytest.mark.parametrize("name", COLLECTIVES)
def test_scratch_memory_is_bounded(name):
    world, nbytes = run(name, 5, (6 << 20) // OPERATIONS[name].blocks(5), root=2)
    assert max(rank.scratch.nbytes for rank in world) <= 10 << 20 < nbytes / 2


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(st.sampled_from(COLLECTIVES), st.integers(1, 19), st.integers(1, 600), st.data())
def test_any_size_count_and_root(name, size, count, data):
    with pytest.MonkeyPatch.context() as patch:  # so that small counts cross every threshold
        for module in (moving, reducing):
            patch.setattr(module, "SMALL_BYTES", 64)
            patch.setattr(module, "SEGMENT_BYTES", 512)
        patch.setattr(moving, "SMALL_ROW_BYTES", 32)
        reduction = data.draw(st.sampled_from(["sum", "prod", "min", "max"]))
        run(name, size, count, reduction=reduction, root=data.draw(st.integers(0, size - 1)))


@pytest.mark.parametrize("count", [3, 20000])
@pytest.mark.parametrize("name", ["all_reduce", "reduce", "reduce_scatter"])
def test_a_float16_average_survives_a_sum_that_overflows(name, count):
    run(name, 4, count, "float16", "avg", scale=4096)
