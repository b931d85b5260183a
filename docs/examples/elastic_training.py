"""Data-parallel training that loses a rank, takes a replacement, and applies each step once.

    anycomm run -n 4 --restarts 1 elastic_training.py

Rank 0 kills itself at step 20. A step's batch is the same whatever the number of ranks, so the
weights end as a single process's would.
"""

import os
import signal
import time

import numpy as np

import anycomm

STEPS, BATCH, FEATURES, RATE = 60, 48, 8, 0.05
RANKS = int(os.environ.get("WORLD_SIZE", "1"))


def gradient(weights, step, rank=0, size=1):
    """Of a linear model's squared error, on this rank's share of that step's batch."""
    inputs = np.random.default_rng(step).normal(size=(BATCH, FEATURES))[rank::size]
    errors = inputs @ (weights - np.arange(FEATURES))
    return 2 * inputs.T @ errors / BATCH


def catch_up(comm, state):
    """Survivors may differ by a step, and a newcomer has made none. Take the furthest state."""
    steps = comm.all_gather_object(state["step"])
    state = comm.broadcast_object(state, root=steps.index(max(steps)))
    if comm.rank == 0:
        print(f"step {state['step']}: the ranks were {comm.previous_ranks}", flush=True)
    return state


def train(comm, dies_at):
    state = {"step": 0, "weights": np.zeros(FEATURES), "applied": []}
    caught_up = None  # the communicator whose ranks are known to hold one state
    while True:
        try:
            if comm is not caught_up:  # a replacement starts here, as the others leave `rebuild`
                state, caught_up = catch_up(comm, state), comm
            step = state["step"]
            if step == STEPS:
                return comm, comm.all_gather_object(state)
            if step == dies_at:
                os.kill(os.getpid(), signal.SIGKILL)
            mine = gradient(state["weights"], step, comm.rank, comm.size)
            time.sleep(0.005)  # a real model takes a while
            total = comm.all_reduce(mine)  # the state changes only after this has returned
            state["weights"] -= RATE * total
            state["applied"].append(step)
            state["step"] += 1
        except anycomm.CommError as error:
            print(f"rank {comm.rank} saw a failure of {error.ranks}", flush=True)
        # It takes in a replacement that is waiting. Only the last steps insist on having it.
        comm = comm.rebuild(min_size=RANKS if state["step"] >= STEPS - 10 else 1)


def main():
    comm = anycomm.init(timeout=120)
    is_first_rank_0 = comm.previous_ranks[comm.rank] == 0 and comm.size > 1
    comm, states = train(comm, dies_at=20 if is_first_rank_0 else None)
    expected = np.zeros(FEATURES)
    for step in range(STEPS):
        expected -= RATE * gradient(expected, step)
    for state in states:
        assert np.array_equal(state["weights"], states[0]["weights"])
        assert np.allclose(state["weights"], expected, rtol=1e-9)
        assert state["applied"] == list(range(STEPS))
    if comm.rank == 0:
        print(f"{comm.size} ranks have a single process's weights, after each step once")
    comm.close()


if __name__ == "__main__":
    main()
