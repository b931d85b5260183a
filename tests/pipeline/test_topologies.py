"""Whatever would finish as single `exchange` calls finishes through `run_communication`."""

import random
from collections import Counter

import numpy as np
import pytest

import anycomm
import ranks
import standin
from anycomm import _arrays
from anycomm.pipeline import Spec, Stage

KINDS = ("activation", "gradient")
LARGE = 1 << 20  # float64s: 8 MiB is past every eager buffer, and the kernel's for a socket


def ring(order):
    return list(zip(order, [*order[1:], order[0]], strict=True))


def edges(shape, size, chance):
    order = chance.sample(range(size), chance.randint(2, size))
    if shape == "ring":
        return ring(order)
    if shape == "chain":
        return ring(order)[:-1]
    if shape == "pairs":
        return [edge for pair in zip(order[::2], order[1::2], strict=False) for edge in ring(pair)]
    # Low and high ranks alternate, so that each low one sends to and receives from higher ones.
    low, high = (chance.sample(half, 2) for half in (range(size // 2), range(size // 2, size)))
    return ring([low[0], high[0], low[1], high[1]])


def finishes(steps):
    """Whether they would as unbuffered exchanges: a transfer needs both ends at their steps."""
    steps = [[set(step) for step in own] for own in steps]
    while any(steps):
        posted = Counter(transfer for own in steps if own for transfer in own[0])
        ready = {transfer for transfer, ends in posted.items() if ends == 2}
        if not ready:
            return False
        for own in filter(None, steps):
            own[0] -= ready
            if not own[0]:
                del own[0]
    return True


def plan(seed, size):
    """Each rank's steps, which are lists of (kind, src, dst, number)."""
    chance = random.Random(seed)
    shapes = ["ring", "chain", "pairs", "minima"]
    steps = [[] for _ in range(size)]
    for number in range(3):
        transfers = [
            (kind, *edge, number)
            for turn, kind in enumerate(KINDS)
            for edge in edges(chance.choice(shapes) if turn else shapes[seed % 4], size, chance)
        ]
        for rank, own in enumerate(steps):
            if mine := [transfer for transfer in transfers if rank in transfer[1:3]]:
                own.append(mine)
    # Cut steps in two wherever that still finishes, so that the ranks' steps don't line up.
    for _ in range(3 * size):
        rank = chance.randrange(size)
        if own := steps[rank]:
            at = chance.randrange(len(own))
            step = chance.sample(own[at], len(own[at]))
            cut = chance.randint(1, len(step))
            parts = [part for part in (step[:cut], step[cut:]) if part]
            trial = [*steps[:rank], [*own[:at], *parts, *own[at + 1 :]], *steps[rank + 1 :]]
            steps = trial if finishes(trial) else steps
    return steps


# Rank 0's payload must reach rank 1 before rank 2 sends the header that rank 0 waits for.
RELAY = [("activation", 0, 1, 0), ("activation", 1, 2, 0), ("activation", 2, 0, 0)]
LATE_HEADER = [[[RELAY[0], RELAY[2]]], [[RELAY[0]], [RELAY[1]]], [[RELAY[1]], [RELAY[2]]], [], []]
# Rank 1 takes the gradient first, and the activation only after rank 2 has had a message.
BOTH = [("activation", 0, 1, 0), ("gradient", 0, 1, 0), ("activation", 1, 2, 0)]
OVERTAKING = [[BOTH[:2]], [[BOTH[1]], [BOTH[2]], [BOTH[0]]], [[BOTH[2]]], [], []]


def label(transfer):
    kind, src, dst, number = transfer
    return float(f"1{KINDS.index(kind)}{src}{dst}{number}")


def follow(stage, steps, count, make):
    for step in steps:
        for transfer in step:
            kind, src, dst, _ = transfer
            if src == stage.rank:
                getattr(stage, f"queue_{kind}")(make(np.full(count, label(transfer))), dst)
            else:
                getattr(stage, f"expect_{kind}")(src)
        stage.run_communication()
        for transfer in step:
            if transfer[2] == stage.rank:
                got = _arrays.to_numpy(getattr(stage, f"{transfer[0]}s").popleft())
                assert got.shape == (count,) and (got == label(transfer)).all(), transfer
    assert not (stage.queued or stage.activations or stage.gradients)


def job(backend, seeds, count, arrays):
    with anycomm.init(backend, timeout=100) as comm:
        plans = [LATE_HEADER, OVERTAKING, *(plan(seed, comm.size) for seed in range(seeds))]
        rank, device = comm.rank, comm.device if arrays == "cupy" else "cpu"
        # A third of the links are declared.
        inputs = {p: Spec([count], "float64") for p in range(comm.size) if (p + 2 * rank) % 3 == 2}
        outputs = {p: Spec([count], "float64") for p in range(comm.size) if (rank + 2 * p) % 3 == 2}
        for declared in ({}, {"inputs": inputs, "outputs": outputs}):
            with Stage(comm, arrays=arrays, **declared) as stage:
                for steps in plans[bool(declared) * 2 :: 1 + bool(declared)]:
                    follow(
                        stage, steps[rank], count, lambda x: _arrays.from_numpy(x, arrays, device)
                    )
        return standin.take_faults() if "nccl" in backend else []


def test_the_plans_are_valid_and_not_aligned():
    plans = [plan(seed, 5) for seed in range(8)]
    assert all(map(finishes, [LATE_HEADER, OVERTAKING, *plans]))
    assert all(max(map(len, steps)) > 3 for steps in plans)
    there, back = ("activation", 0, 1, 0), ("activation", 1, 0, 0)
    assert not finishes([[[there], [back]], [[back], [there]]])


@pytest.mark.parametrize(("backend", "seeds"), [("shm", 12), ("mpi", 4)])
def test_no_topology_deadlocks(backend, seeds):
    assert ranks.values(job, 5, backend, seeds, LARGE, "numpy", deadline=200) == [[]] * 5


@pytest.mark.slow
@pytest.mark.parametrize("backend", ranks.CPU_BACKENDS)
def test_many_topologies(backend):
    assert ranks.values(job, 5, backend, 60, LARGE, "numpy", deadline=550) == [[]] * 5


@pytest.mark.parametrize("arrays", ["cupy", pytest.param("numpy", marks=pytest.mark.slow)])
def test_no_topology_deadlocks_on_simulated_nccl(arrays):
    # The stand-in buffers nothing, so any size will do.
    faults = ranks.values(job, 5, "cupy-nccl", 8, 100, arrays, env=standin.env(), deadline=200)
    assert faults == [[]] * 5
