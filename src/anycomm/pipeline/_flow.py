"""The queued transfers of one kind of tensor, and how the next of them move."""

from collections import deque
from collections.abc import Generator, Mapping
from typing import TYPE_CHECKING, Any

from anycomm._arrays import adapter_named, adapter_of, describe, framework_of, from_numpy, to_numpy
from anycomm._device import Device
from anycomm.pipeline._spec import Spec, blank_header, decode, encode, spec_of
from anycomm.pipeline._transports import Transport

if TYPE_CHECKING:
    from anycomm import Work

Transfer = Generator["Work[Any]", None, None]
"""A generator that posts work and yields it. It is resumed when that work is done."""


class Flow:
    """The send and receive queues for one kind of tensor: activations or gradients."""

    def __init__(
        self,
        kind: str,
        rank: int,
        transports: tuple[Transport, Transport],
        sent: Mapping[int, Spec],
        received: Mapping[int, Spec],
        arrays: str,
        device: Device,
    ) -> None:
        self.kind = kind
        self.sends: deque[tuple[Any, Spec, int]] = deque()
        self.recvs: deque[int] = deque()
        self.arrived: deque[Any] = deque()
        self._rank = rank
        self._out, self._in = transports
        self._sent, self._received = sent, received
        self._arrays, self._device = arrays, device

    def queue(self, tensor: Any, dst: int) -> None:
        spec = spec_of(tensor)
        declared = self._sent.get(dst, spec)
        if (spec.shape, spec.dtype) != (declared.shape, declared.dtype):
            raise ValueError(
                f"this {self.kind} for rank {dst} is {spec}, but the link is declared as "
                f"{declared}; declare nothing for a link whose shapes vary"
            )
        self.sends.append((tensor, declared, dst))

    def check_next(self) -> None:
        to_self = bool(self.sends) and self.sends[0][2] == self._rank
        from_self = bool(self.recvs) and self.recvs[0] == self._rank
        if to_self != from_self:
            raise ValueError(
                f"rank {self._rank} would wait for itself: a stage must expect the {self.kind} "
                "that it sends to itself in the same step"
            )

    def take_next(self, timeout: float | None) -> list[Transfer]:
        if self.recvs and self.recvs[0] == self._rank:
            self.recvs.popleft()
            tensor, spec, _ = self.sends.popleft()
            return [self._copy_to_self(tensor, spec, timeout)]
        transfers = []
        if self.recvs:
            transfers.append(self._receive(self.recvs.popleft(), timeout))
        if self.sends:
            transfers.append(self._send(*self.sends.popleft(), timeout))
        return transfers

    def _send(self, tensor: Any, spec: Spec, dst: int, timeout: float | None) -> Transfer:
        transport, works = self._out, []
        messages = [tensor] if dst in self._sent else [encode(spec), tensor]
        for message in [transport.staged(message) for message in messages]:
            with transport.posting(message):
                works.append(transport.channels[self._rank].isend(message, dst, timeout=timeout))
        yield from works

    def _receive(self, src: int, timeout: float | None) -> Transfer:
        spec = self._received.get(src)
        if spec is None:
            spec = decode((yield from self._receive_into(blank_header(), src, timeout)))
        self._deliver((yield from self._receive_into(self._empty(spec), src, timeout)), spec)

    def _receive_into(
        self, array: Any, src: int, timeout: float | None
    ) -> Generator[Any, None, Any]:
        transport = self._in
        destination = transport.staged(array)
        with transport.posting(destination):
            work = transport.channels[src].irecv(destination, src, timeout=timeout)
        yield work
        if destination is array:
            return array
        return from_numpy(to_numpy(destination), framework_of(array), describe(array).device)

    def _copy_to_self(self, tensor: Any, spec: Spec, timeout: float | None) -> Transfer:
        copy, me = self._empty(spec), self._rank
        self._out.channels[me].exchange([(tensor, me)], [(copy, me)], timeout=timeout)
        self._deliver(copy, spec)
        yield from ()

    def _empty(self, spec: Spec) -> Any:
        return adapter_named(self._arrays).empty(spec.shape, spec.dtype, self._device)

    def _deliver(self, array: Any, spec: Spec) -> None:
        if spec.requires_grad:
            adapter_of(array).require_grad(array)
        self.arrived.append(array)
