"""A device's memory, along with the stream that one call works on."""

from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from anycomm._core import buffer
from anycomm._core.staging import Memory
from anycomm._core.view import new_array
from anycomm._device import Device
from anycomm.plugin import ArrayAdapter, Buffer, Event
from anycomm.plugin._backend import Stepping

if TYPE_CHECKING:
    from anycomm._core.streams import Marker


class DeviceMemory(Memory):
    """`marker` is that of a stream-ordered backend that works in it."""

    def __init__(
        self, adapter: ArrayAdapter, device: Device, stream: int, marker: "Marker | None" = None
    ) -> None:
        super().__init__(device, stream)
        self.adapter, self._marker = adapter, marker
        self._scratch: list[Buffer] = []  # kept for as long as the call's arrays are

    def current(self) -> AbstractContextManager[object]:
        return self.adapter.using(self.device, self.stream)

    def allocate(self, nbytes: int) -> Buffer:
        with self.current():
            data = new_array(self.adapter, (nbytes,), "uint8", self.device).buffer
        self._scratch.append(data)
        return data

    def copy(self, dst: Buffer, src: Buffer) -> None:
        if dst.nbytes and (dst.address != src.address or dst.device != src.device):
            with self.current():
                self.adapter.copy(dst.view("uint8"), src.view("uint8"))

    def upload(self, data: Buffer) -> Buffer:
        there = self.allocate(data.nbytes).view(data.dtype)
        self.copy(there, data)
        return there

    def download(self, data: Buffer) -> Stepping[Buffer]:
        # A copy to the host would wait too, but with no deadline.
        yield from self.settle()
        here = buffer.allocate(data.nbytes).view(data.dtype)
        self.copy(here, data)
        return here

    def mark(self) -> Event:
        with self.current():
            return self.adapter.record(self.device)

    def settle(self) -> Stepping[None]:
        # A backend's own mark also carries its errors.
        yield self.mark() if self._marker is None else self._marker.mark(self.stream)

    def reduce(self, dst: Buffer, src: Buffer, reduction: str) -> bool:
        with self.current():
            return self.adapter.reduce(dst, src, reduction)
