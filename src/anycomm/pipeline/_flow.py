"""The queued transfers of one kind of tensor, and how the next of them move."""

from collections import deque
from collections.abc import Generator, Mapping
from typing import TYPE_CHECKING, Any

from anycomm._arrays import adapter_named, adapter_of, describe, framework_of, from_numpy, to_numpy
from anycomm._device import Device
from anycomm.pipeline._lanes import Lane
from anycomm.pipeline._spec import Spec, blank_header, decode, encode, spec_of

if TYPE_CHECKING:
    from anycomm import Work

Transfer = Generator["Work[Any]", None, None]
"""Posts work and yields it, to be resumed when that is done."""


class Flow:
    def __init__(
        self,
        kind: str,
        rank: int,
        lanes: tuple[Lane, Lane],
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
        self._out, self._in = lanes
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
            return [self._keep(tensor, spec, timeout)]
        transfers = []
        if self.recvs:
            transfers.append(self._receive(self.recvs.popleft(), timeout))
        if self.sends:
            transfers.append(self._send(*self.sends.popleft(), timeout))
        return transfers

    def _send(self, tensor: Any, spec: Spec, dst: int, timeout: float | None) -> Transfer:
        lane, works = self._out, []
        messages = [tensor] if dst in self._sent else [encode(spec), tensor]
        for message in [lane.carried(message) for message in messages]:
            with lane.posting(message):
                works.append(lane.channels[self._rank].isend(message, dst, timeout=timeout))
        yield from works

    def _receive(self, src: int, timeout: float | None) -> Transfer:
        spec = self._received.get(src)
        if spec is None:
            spec = decode((yield from self._fill(blank_header(), src, timeout)))
        self._deliver((yield from self._fill(self._empty(spec), src, timeout)), spec)

    def _fill(self, array: Any, src: int, timeout: float | None) -> Generator[Any, None, Any]:
        lane = self._in
        landing = lane.carried(array)
        with lane.posting(landing):
            work = lane.channels[src].irecv(landing, src, timeout=timeout)
        yield work
        if landing is array:
            return array
        return from_numpy(to_numpy(landing), framework_of(array), describe(array).device)

    def _keep(self, tensor: Any, spec: Spec, timeout: float | None) -> Transfer:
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
