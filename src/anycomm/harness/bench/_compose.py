"""Small pieces that compose calls into something to time."""

import itertools
import time
from collections.abc import Sequence
from typing import Any

from anycomm import _arrays
from anycomm.harness.bench._data import Arrays, tiles
from anycomm.harness.bench._timing import Action, Call, fused, nothing

_SPIN_SECONDS = 0.5


def rotating(actions: Sequence[Action]) -> Action:
    """An action that runs the next of `actions` each time that it is called."""
    if len(actions) == 1:
        return actions[0]
    turns = itertools.cycle(actions)
    return lambda: next(turns)()


def queued(start: Action, window: int) -> Action:
    """Call `start`, which gives a tuple of `Work`s, `window` times; then wait for them all."""

    def drain() -> tuple[()]:
        for works in [start() for _ in range(window)]:
            for work in works:
                work.wait()
        return ()

    return drain


def start_both(start: Action, other: Action) -> Action:
    """Start both, and give all their `Work`s."""
    return lambda: start() + other()


def on_stream(action: Action, arrays: Arrays, stream: int | None) -> Action:
    """Run `action` on that device stream, since work on a single stream never overlaps."""
    if stream is None:
        return action
    using = _arrays.adapter_named(arrays.framework).using

    def switched() -> Any:
        with using(arrays.device, stream):
            return action()

    return switched


def then_wait(action: Action, finish: Action) -> Action:
    """Run `action`, then `finish`, which waits for the device work that it enqueued."""
    if finish is nothing:
        return action

    def whole() -> Any:
        returned = action()
        finish()
        return returned

    return whole


def device_wait(arrays: Arrays, synchronize: Action) -> Action:
    """An action that waits for all the work on the device's current stream.

    It spins on an event, which adds the least to the measured time. After `_SPIN_SECONDS` it calls
    `synchronize`, which has a deadline and reports failures.
    """
    record, device = _arrays.adapter_named(arrays.framework).record, arrays.device

    def settle() -> None:
        done, limit = record(device).done, time.monotonic() + _SPIN_SECONDS
        while not done():
            if time.monotonic() > limit:
                synchronize()

    return settle


def gemm(arrays: Arrays, side: int, count: int) -> Action:
    """`count` float32 matrix products, in the arrays' own framework. They leave no `Work`."""
    row = tiles("float32", "prod", 1, side)[0]
    matrix = arrays.of(row.repeat(side, axis=0), side)
    product = fused(Call(type(matrix).__matmul__, (matrix, matrix)))

    def products() -> tuple[()]:
        for _ in range(count):
            product()
        return ()

    return products
