"""The orders in which a chain of stages runs its microbatches."""

import operator
from collections.abc import Callable, Iterator
from typing import Any

from anycomm.pipeline._stage import Stage

Forward = Callable[[int, Any], Any]
"""`forward(microbatch, x) -> y`. `x` is None on the first stage."""
Backward = Callable[[int, Any, Any, Any], Any]
"""`backward(microbatch, x, y, dy) -> dx`. `dy` is None on the last stage."""


def forward_only(stage: Stage, microbatches: int, forward: Forward) -> list[Any]:
    """Run each microbatch through the stages, in rank order.

    Gives what `forward` returned for each on the last stage, and an empty list on the others.
    """
    return _run(stage, microbatches, forward, None, 0)


def all_forward_all_backward(
    stage: Stage, microbatches: int, forward: Forward, backward: Backward
) -> list[Any]:
    """Run every forward pass, then every backward pass. The result is `forward_only`'s."""
    return _run(stage, microbatches, forward, _checked(backward, "backward"), microbatches)


def one_forward_one_backward(
    stage: Stage, microbatches: int, forward: Forward, backward: Backward
) -> list[Any]:
    """Alternate the passes, so that a stage holds at most `size - rank` microbatches at once.

    The result is `forward_only`'s.
    """
    warmup = stage.size - 1 - stage.rank
    return _run(stage, microbatches, forward, _checked(backward, "backward"), warmup)


def _checked(callback: Backward, name: str) -> Backward:
    if not callable(callback):
        raise TypeError(f"{name} must be callable; got {callback!r}")
    return callback


def _passes(count: int, warmup: int, backward: bool) -> Iterator[tuple[bool, int]]:
    """(is forward, microbatch), with the forward passes `warmup` microbatches ahead."""
    for turn in range(count + warmup):
        if turn < count:
            yield True, turn
        if backward and turn >= warmup:
            yield False, turn - warmup


def _passed_on(tensor: Any, callback: str, microbatch: int, wanted: str) -> Any:
    if tensor is None:
        raise TypeError(f"{callback} gave None for microbatch {microbatch}; return {wanted}")
    return tensor


def _run(
    stage: Stage, count: int, forward: Forward, backward: Backward | None, warmup: int
) -> list[Any]:
    if not hasattr(count, "__index__"):
        raise TypeError(f"microbatches is their number; got {type(count).__name__}")
    if operator.index(count) < 0:
        raise ValueError(f"the number of microbatches can't be negative; got {count}")
    if not callable(forward):
        raise TypeError(f"forward must be callable; got {forward!r}")
    if stage.queued or stage.activations or stage.gradients:
        raise RuntimeError(
            "a schedule needs an idle stage: run the queued transfers, and take what has arrived "
            "out of stage.activations and stage.gradients"
        )
    before, after = stage.rank - 1, stage.rank + 1
    first, last = before < 0, after == stage.size
    held: dict[int, tuple[Any, Any]] = {}
    results = []

    def communicate() -> None:
        if stage.queued:
            stage.run_communication()

    def run_forward(index: int) -> None:
        if not first:
            stage.expect_activation(before)
        # Run the receive together with the previous pass's send, so that neighbours that send to
        # each other don't deadlock.
        communicate()
        x = None if first else stage.activations.popleft()
        y = forward(index, x)
        if backward:
            held[index] = x, y
        if last:
            results.append(y)
        else:
            stage.queue_activation(_passed_on(y, "forward", index, "the stage's output"), after)

    def run_backward(index: int, backward: Backward) -> None:
        if not last:
            stage.expect_gradient(after)
        communicate()
        dx = backward(index, *held.pop(index), None if last else stage.gradients.popleft())
        if not first:
            wanted = "the gradient of its input, or zeros if there is none"
            stage.queue_gradient(_passed_on(dx, "backward", index, wanted), before)

    for is_forward, index in _passes(count, min(warmup, count), backward is not None):
        if is_forward:
            run_forward(index)
        elif backward:
            run_backward(index, backward)
    communicate()
    return results
