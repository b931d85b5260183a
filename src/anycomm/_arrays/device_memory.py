"""A device's memory, along with the stream that one call works on."""

from collections.abc import Iterable
from contextlib import AbstractContextManager

from anycomm._core import buffer
from anycomm._core.drivers import Driver, StreamDriver
from anycomm._core.staging import Memory
from anycomm._core.view import new_array
from anycomm._device import Device
from anycomm.plugin import ArrayAdapter, Buffer, Event, Handle
from anycomm.plugin._backend import Stepping


class AllOf:
    """A handle on several."""

    def __init__(self, handles: Iterable[Handle]) -> None:
        self._handles = list(handles)

    def done(self) -> bool:
        self._handles = [handle for handle in self._handles if not handle.done()]
        return not self._handles


class DeviceMemory(Memory):
    """It takes the adapter's current stream. `driver` is the backend's that works in it, if any."""

    def __init__(self, adapter: ArrayAdapter, device: Device, driver: Driver | None = None) -> None:
        super().__init__(device, adapter.current_stream(device))
        self.adapter, self._driver = adapter, driver
        self._scratch: list[Buffer] = []  # kept until the device is done with the call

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

    def completion(self, event: Event) -> Handle:
        """The library's own handles are polled too, since they carry its errors."""
        enqueued = self._driver.take_enqueued() if isinstance(self._driver, StreamDriver) else []
        return AllOf([*enqueued, event])

    def settle(self) -> Stepping[None]:
        yield self.completion(self.mark())

    def reduce(self, dst: Buffer, src: Buffer, reduction: str) -> bool:
        with self.current():
            return self.adapter.reduce(dst, src, reduction)
