"""Keeps a step's four transfers from waiting for one another.

A step may send and receive both an activation and a gradient. Host backends progress posted work
independently, so one channel for activations and one for gradients are enough.

NCCL runs the work of a stream, and of a communicator, in the order posted. So each of the four
transfers gets its own stream, and the stages are colored so that peers differ. A stage sends on the
channel of its color, and therefore never receives on the channel that it sends on.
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


class Transport:
    """Posts the sends, or the receives, of one kind of tensor on a host backend."""

    def __init__(self, channels: Sequence["Communicator"]) -> None:
        self.channels = channels
        """The channel on which each rank sends."""

    def staged(self, array: Any) -> Any:
        """`array`, or a copy of it that can be posted without blocking."""
        return array

    def posting(self, array: Any) -> AbstractContextManager[object]:
        """The context in which to post a transfer of an array from `staged`."""
        return nullcontext()


class StreamTransport(Transport):
    """Posts them on a stream of its own, for a stream-ordered backend."""

    def __init__(self, channels: Sequence["Communicator"], number: int) -> None:
        super().__init__(channels)
        self._device = channels[0].device
        self._framework = _introspect.device_arrays(channels[0])
        self._stream = _side_stream(self._framework, self._device, number)

    def staged(self, array: Any) -> Any:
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


def open_transports(
    comm: "Communicator", stages: Sequence[Links], kind: int, closing: ExitStack
) -> tuple[Transport, Transport]:
    """The transports on which to send and to receive one kind of tensor. Collective."""

    def channel() -> "Communicator":
        made = comm.split(0)
        assert made is not None
        return closing.enter_context(made)

    if not _introspect.stream_ordered(comm):
        transport = Transport([channel()] * comm.size)
        return transport, transport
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
    return StreamTransport(channels, 2 * kind), StreamTransport(channels, 2 * kind + 1)
