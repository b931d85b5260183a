"""Keeps a step's four transfers from waiting for one another.

Host backends progress posted work independently, so activations and gradients need only a channel
each. NCCL runs a stream's work, and a communicator's, in the order posted. There each of the four
has a stream of its own, and a stage sends on the channel of its color, which no peer shares, and so
never receives on the channel that it sends on.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

from anycomm import _introspect
from anycomm._arrays import adapter_named, adapter_of, describe, from_numpy, to_numpy
from anycomm.pipeline._links import Links, colors_of

if TYPE_CHECKING:
    from anycomm import Communicator


class Lane:
    """One direction of one kind of tensor, on a host backend."""

    def __init__(self, channels: Sequence["Communicator"]) -> None:
        self.channels = channels
        """The channel on which each rank sends."""

    def carried(self, array: Any) -> Any:
        """`array`, or a copy of it that can be posted without blocking."""
        return array

    def posting(self, array: Any) -> AbstractContextManager[object]:
        """The context in which to post a transfer of a carried array."""
        return nullcontext()


class StreamLane(Lane):
    def __init__(self, channels: Sequence["Communicator"], number: int) -> None:
        super().__init__(channels)
        self._device = channels[0].device
        self._framework = _introspect.device_arrays(channels[0])
        self._stream = _side_stream(self._framework, self._device, number)

    def carried(self, array: Any) -> Any:
        if describe(array).device == self._device:
            return array
        return from_numpy(to_numpy(array), self._framework, self._device)

    @contextmanager
    def posting(self, array: Any) -> Iterator[None]:
        adapter = adapter_of(array)
        adapter.record(self._device).order(self._stream)
        with adapter.using(self._device, self._stream):
            yield


@cache
def _side_stream(framework: str, device: Any, number: int) -> int:
    return adapter_named(framework).new_stream(device)


def open_lanes(
    comm: "Communicator", stages: Sequence[Links], kind: int, closing: ExitStack
) -> tuple[Lane, Lane]:
    """The lanes on which to send and to receive one kind of tensor. Collective."""

    def channel() -> "Communicator":
        made = comm.split(0)
        assert made is not None
        return closing.enter_context(made)

    if not _introspect.stream_ordered(comm):
        lane = Lane([channel()] * comm.size)
        return lane, lane
    colors = colors_of(stages)
    by_color = [channel() for _ in range(max(colors) + 1)]
    peers = stages[comm.rank].peers - {comm.rank}
    for color, connecting in enumerate(by_color):
        # Under check=True each post would block the host; the stage has checked the shapes.
        _introspect.post_without_meeting(connecting)
        # NCCL blocks the host in the first transfer with each peer, until the peer makes its own.
        sends = [(np.zeros(1), peer) for peer in peers if colors[comm.rank] == color]
        recvs = [(np.zeros(1), peer) for peer in peers if colors[peer] == color]
        connecting.exchange(sends, recvs)
    channels = [by_color[color] for color in colors]
    return StreamLane(channels, 2 * kind), StreamLane(channels, 2 * kind + 1)
