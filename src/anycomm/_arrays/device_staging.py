"""Stages a call that needs a device or an adapter's own copies.

An array reaches the backend in up to three copies, each made only if it is needed: to a stand-in,
if its adapter won't export it; to a contiguous array; and to memory that the backend can address.
"""

from collections.abc import Sequence
from typing import NamedTuple

from anycomm._arrays.adapters import adapter_named
from anycomm._arrays.convert import contiguous_like
from anycomm._arrays.device_memory import DeviceMemory
from anycomm._core import buffer
from anycomm._core.drivers import Driver
from anycomm._core.staging import Staging
from anycomm._core.steps import Steps
from anycomm._core.view import View, pack, unpack
from anycomm._device import CPU, Device
from anycomm.plugin import Buffer, Event, Handle
from anycomm.plugin._backend import Stepping


class _Staged(NamedTuple):
    view: View
    flat: View
    """`view`, or a contiguous array beside it if it is strided on a device."""
    data: Buffer
    """What the backend is given."""
    home: DeviceMemory | None
    """The stream that a device array's own framework was on at the call."""


class DeviceStaging(Staging):
    """`device` is the communicator's, and `framework` allocates there.

    `native` is false if anycomm itself computes on the buffers, which it does best on the host.
    """

    def __init__(
        self,
        device: Device,
        framework: str | None,
        driver: Driver,
        views: Sequence[View],
        native: bool,
    ) -> None:
        self._on_stream = driver.stream_ordered
        self._homes: dict[object, DeviceMemory] = {}
        self._arrays: list[_Staged] = []  # kept until the device is done with the call
        self._loads: list[_Staged] = []
        self._stores: list[_Staged] = []
        self._produced: list[Event] = []
        self._waits_on_host = False
        if not driver.addresses_device:
            return
        there = [view for view in views if view.device == device]
        if (native and there and len(there) == len(views)) or not driver.addresses_host:
            assert framework
            adapter = there[0].kind.adapter if there else adapter_named(framework)
            self.memory = self._homes[adapter, device] = DeviceMemory(adapter, device, driver)

    def wait_on_host(self) -> None:
        """Have the call finish only once the device has run it, as a barrier must."""
        self._waits_on_host = True

    def source(self, view: View) -> Buffer:
        staged = self._stage(view)
        self._load_in_turn(staged)
        return staged.data

    def target(self, view: View, keep: bool) -> Buffer:
        staged = self._stage(view)
        if keep:
            self._load_in_turn(staged)
        self._stores.append(staged)
        return staged.data

    def _stage(self, view: View) -> _Staged:
        memory, flat, home = self.memory, view, None
        if not view.nbytes:
            return _Staged(view, view, view.buffer, None)
        if view.device != CPU:
            key = view.kind.adapter, view.device
            if key not in self._homes:
                self._homes[key] = DeviceMemory(*key)
            home = self._homes[key]
            if not view.contiguous:
                with home.current():
                    flat = contiguous_like(view)
            if self._on_stream:
                self._follow(home)
            else:  # another thread may do the copying, and its default stream is not this one's
                self._produced.append(home.mark())
        in_place = flat.contiguous and flat.device == memory.device
        self.crosses_devices |= view.device != memory.device
        staged = _Staged(
            view, flat, flat.buffer if in_place else memory.allocate(view.nbytes), home
        )
        self._arrays.append(staged)
        return staged

    def _follow(self, home: DeviceMemory) -> None:
        """Order the call's stream after an array's own."""
        if isinstance(self.memory, DeviceMemory) and home.stream != self.memory.stream:
            home.mark().order(self.memory.stream)

    def _load_in_turn(self, staged: _Staged) -> None:
        # A stream keeps the order by itself. A copy to it may also block behind a stuck kernel,
        # and must not hold the communicator's lock meanwhile, or nothing could abort that kernel.
        if self._on_stream:
            self._copy_in(staged)
        else:
            self._loads.append(staged)

    def _copy_in(self, staged: _Staged) -> None:
        view, flat, data, home = staged
        if not view.nbytes:
            return
        if home is not None:
            if view.stands_in or flat is not view:
                with home.current():
                    view.kind.adapter.assign(flat.array, view.given)
                self._follow(home)
            home.copy(data, flat.buffer)
            return
        if view.stands_in:
            view.kind.adapter.assign(view.array, view.given)
        here = view.buffer
        if not view.contiguous:
            here = data if data.device == CPU else buffer.allocate(view.nbytes)
            pack(here, view)
        self.memory.copy(data, here)

    def load(self) -> Handle | None:
        return None if self._on_stream else Steps(self._load())

    def _load(self) -> Stepping[None]:
        while self._produced:
            yield self._produced.pop()
        while self._loads:
            self._copy_in(self._loads.pop())
        yield from self.memory.settle()  # a library that knows no streams needs its buffers ready

    def deliver(self) -> Handle:
        return Steps(self._deliver())

    def _deliver(self) -> Stepping[None]:
        """Carry the results to the caller's arrays, and order their streams after the work."""
        memory = self.memory
        stores, self._stores = self._stores, []
        if isinstance(memory, DeviceMemory):
            for other in self._homes.values():
                if other.stream != memory.stream:
                    memory.mark().order(other.stream)
        for view, flat, data, home in stores:
            if not view.nbytes:
                continue
            if home is None:
                if data.device != CPU or not view.contiguous:
                    unpack(view, (yield from memory.download(data)))
                if view.stands_in:
                    view.kind.adapter.assign(view.given, view.array)
                continue
            home.copy(flat.buffer, data)
            if view.stands_in or flat is not view:
                with home.current():
                    view.kind.adapter.assign(view.given, flat.array)
                self._follow(home)
            if not self._on_stream:
                yield from home.settle()  # `wait` may be called on another stream
        if self._waits_on_host:
            yield from memory.settle()

    def completion(self) -> Handle | None:
        if not (self._on_stream and isinstance(self.memory, DeviceMemory)):
            return None
        self._last_event = self.memory.mark()
        return self.memory.completion(self._last_event)

    def order(self) -> None:
        """Make the current streams of the call's frameworks wait for it."""
        for home in self._homes.values():
            stream = home.adapter.current_stream(home.device)
            if stream != self.memory.stream:
                self._last_event.order(stream)
