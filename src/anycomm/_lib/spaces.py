"""The memory that one call works in: the host's, or a device's along with a stream."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anycomm._arrays import new_array
from anycomm._device import CPU, Device
from anycomm._dtypes import numpy_dtype
from anycomm._lib.link import Link
from anycomm._lib.tasks import Steps
from anycomm._native import buffer as native
from anycomm.plugin import ArrayAdapter, Buffer, Event, Handle

_UFUNCS = {"sum": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum}

Kernel = Callable[[NDArray[Any], NDArray[Any]], object]


def _elements(data: Buffer) -> NDArray[Any]:
    return np.frombuffer(memoryview(data), numpy_dtype(data.dtype))


class AllOf:
    """A handle on several."""

    def __init__(self, handles: Iterable[Handle]) -> None:
        self._handles = list(handles)

    def done(self) -> bool:
        self._handles = [handle for handle in self._handles if not handle.done()]
        return not self._handles


class Space:
    """Host memory."""

    device: Device = CPU
    stream = 0

    def allocate(self, nbytes: int) -> Buffer:
        return native.allocate(nbytes)

    def copy(self, dst: Buffer, src: Buffer) -> None:
        native.copy(dst, src)

    def upload(self, data: Buffer) -> Buffer:
        """Host memory's contents, in this space."""
        return data

    def download(self, data: Buffer) -> Steps[Buffer]:
        """This space's contents, on the host."""
        return data
        yield

    def settle(self) -> Steps[None]:
        """Wait on the host for what has been enqueued."""
        yield from ()

    def apply(self, kernel: Kernel, dst: Buffer, src: Buffer) -> Steps[None]:
        """Run NumPy code that updates `dst`."""
        with np.errstate(all="ignore"):
            kernel(_elements(dst), _elements(src))
        yield from ()

    def reduce(self, dst: Buffer, src: Buffer, reduction: str) -> Steps[None]:
        if dst.nbytes:
            ufunc = _UFUNCS[reduction]
            yield from self.apply(lambda a, b: ufunc(a, b, out=a), dst, src)


HOST = Space()


class DeviceSpace(Space):
    def __init__(self, adapter: ArrayAdapter, device: Device, link: Link | None = None) -> None:
        self.adapter, self.device, self.link = adapter, device, link
        self.stream = adapter.current_stream(device)
        self.held: list[object] = []
        """Scratch memory, kept until the device is done with the call."""

    def current(self) -> Any:
        return self.adapter.using(self.device, self.stream)

    def allocate(self, nbytes: int) -> Buffer:
        with self.current():
            data = new_array(self.adapter, (nbytes,), "uint8", self.device).buffer
        self.held.append(data)
        return data

    def copy(self, dst: Buffer, src: Buffer) -> None:
        if dst.nbytes and (dst.address != src.address or dst.device != src.device):
            with self.current():
                self.adapter.copy(dst.view("uint8"), src.view("uint8"))

    def upload(self, data: Buffer) -> Buffer:
        there = self.allocate(data.nbytes).view(data.dtype)
        self.copy(there, data)
        return there

    def download(self, data: Buffer) -> Steps[Buffer]:
        # A copy to the host would wait too, but with no deadline.
        yield from self.settle()
        here = native.allocate(data.nbytes).view(data.dtype)
        self.copy(here, data)
        return here

    def mark(self) -> Event:
        with self.current():
            return self.adapter.record(self.device)

    def completion(self, event: Event) -> Handle:
        """The library's own handles are polled too, since they carry its errors."""
        handles: list[Handle] = []
        if self.link is not None:
            handles, self.link.enqueued = self.link.enqueued, []
        return AllOf([*handles, event])

    def settle(self) -> Steps[None]:
        yield self.completion(self.mark())

    def apply(self, kernel: Kernel, dst: Buffer, src: Buffer) -> Steps[None]:
        here = yield from self.download(dst)
        other = here if src is dst else (yield from self.download(src))
        yield from HOST.apply(kernel, here, other)
        self.copy(dst, here)

    def reduce(self, dst: Buffer, src: Buffer, reduction: str) -> Steps[None]:
        with self.current():
            if not dst.nbytes or self.adapter.reduce(dst, src, reduction):
                return
        yield from super().reduce(dst, src, reduction)
