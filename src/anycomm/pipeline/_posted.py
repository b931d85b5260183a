"""Steps on a host backend, which progresses each posted transfer whatever the others wait for.

Activations and gradients have a channel each, so they never match each other.
"""

from collections.abc import Generator, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from anycomm import _introspect
from anycomm._core.request import wait_any
from anycomm.pipeline._flow import Flow
from anycomm.pipeline._spec import blank_header, decode, encode

if TYPE_CHECKING:
    from anycomm import Communicator, Work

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
    tensor, spec, dst = flow.sends.popleft()
    messages = [tensor] if dst in flow.sent else [encode(spec), tensor]
    yield from [channel.isend(message, dst, timeout=timeout) for message in messages]


def _receive(flow: Flow, channel: "Communicator", timeout: float | None) -> Transfer:
    src = flow.recvs.popleft()
    spec = flow.received.get(src)
    if spec is None:
        header = blank_header()
        yield channel.irecv(header, src, timeout=timeout)
        spec = decode(header)
    tensor = flow.empty(spec)
    yield channel.irecv(tensor, src, timeout=timeout)
    flow.deliver(tensor, spec)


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
