"""Steps on a host backend, which progresses each posted transfer whatever the others wait for.

Activations and gradients have a channel each, so they never match each other.
"""

import struct
from collections.abc import Generator, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import numpy as np

from anycomm import _introspect
from anycomm._core.first_ready import wait_any
from anycomm.pipeline._flow import Flow

if TYPE_CHECKING:
    from anycomm import Communicator, Work

SLOT_BYTES = 512
"""A header's first message has this length. It starts with the header's, and any rest follows."""
_LENGTH = struct.Struct("!I")

Transfer = Generator["Work[Any]", None, None]
"""A generator that posts work and yields it. It is resumed when that work is done."""


class PostedSteps:
    """All ranks construct one together. `closing` gets what must be closed."""

    def __init__(self, comm: "Communicator", flows: Sequence[Flow], closing: ExitStack) -> None:
        self._channels = {
            flow: closing.enter_context(_introspect.message_channel(comm)) for flow in flows
        }

    def run(self, timeout: float | None) -> None:
        transfers = []
        for flow, channel in self._channels.items():
            if flow.copy_to_self(channel, timeout):
                continue
            if flow.recvs:
                transfers.append(_receive(flow, channel, timeout))
            if flow.sends:
                transfers.append(_send(flow, channel, timeout))
        _drive(transfers)


def _send(flow: Flow, channel: "Communicator", timeout: float | None) -> Transfer:
    value, _, header, dst = flow.sends.popleft()
    messages = [value]
    if header:
        header = flow.headers.encode(header, dst)
        data = np.frombuffer((_LENGTH.pack(len(header)) + header).ljust(SLOT_BYTES), np.uint8)
        messages[:0] = [part for part in (data[:SLOT_BYTES], data[SLOT_BYTES:]) if part.size]
    yield from [channel.isend(message, dst, timeout=timeout) for message in messages]


def _receive(flow: Flow, channel: "Communicator", timeout: float | None) -> Transfer:
    src = flow.recvs.popleft()
    specs = flow.received.get(src)
    if specs is None:
        slot = np.empty(SLOT_BYTES, np.uint8)
        yield channel.irecv(slot, src, timeout=timeout)
        data = slot.tobytes()
        end = _LENGTH.size + _LENGTH.unpack_from(data)[0]
        if end > SLOT_BYTES:
            rest = np.empty(end - SLOT_BYTES, np.uint8)
            yield channel.irecv(rest, src, timeout=timeout)
            data += rest.tobytes()
        specs = flow.headers.decode(data[_LENGTH.size : end], src)
    work = channel.irecv(flow.empty(specs), src, timeout=timeout)
    yield work
    flow.deliver(work.wait(), specs)


def _drive(transfers: list[Transfer]) -> None:
    """Resume each transfer as soon as its own work is done, whatever the others wait for."""
    waiting = {t: work for t in transfers if (work := next(t, None)) is not None}
    while waiting:
        wait_any(list(waiting.values()))
        for transfer, work in list(waiting.items()):
            if work.done():
                work.wait()
                following = next(transfer, None)
                if following is None:
                    del waiting[transfer]
                else:
                    waiting[transfer] = following
