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
    """Each call makes the next of the actions."""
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


def beside(start: Action, other: Action) -> Action:
    """Start both, and give all their `Work`s."""
    return lambda: start() + other()


def on_stream(action: Action, arrays: Arrays, stream: int | None) -> Action:
    """Run it on that stream of the device: work on one stream would never overlap."""
    if stream is None:
        return action
    using = _arrays.adapter_named(arrays.framework).using

    def switched() -> Any:
        with using(arrays.device, stream):
            return action()

    return switched


def finished(action: Action, finish: Action) -> Action:
    """Run it, and wait for what it only enqueued."""
    if finish is nothing:
        return action

    def whole() -> Any:
        returned = action()
        finish()
        return returned

    return whole


def settled(arrays: Arrays, synchronize: Action) -> Action:
    """Wait until the device has done all that the current stream was given.

    Spinning on an event adds least to the time. `synchronize` has the deadline and sees failures.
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
