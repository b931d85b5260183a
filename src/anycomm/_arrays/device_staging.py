"""Stages a call that needs a device or an adapter's own copies.

An array reaches the backend in up to three copies, each made only if it is needed: to a stand-in,
if its adapter won't export it; to a contiguous array; and to memory that the backend can address.
"""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from anycomm._arrays.adapter_marker import new_stream
from anycomm._arrays.adapters import adapter_named
from anycomm._arrays.convert import contiguous_like
from anycomm._arrays.device_memory import DeviceMemory
from anycomm._core import buffer
from anycomm._core.drivers import Driver
from anycomm._core.staging import Staging
from anycomm._core.steps import Steps
from anycomm._core.streams import capture_error
from anycomm._core.view import View, pack, unpack
from anycomm._device import CPU, Device
from anycomm.plugin import ArrayAdapter, Buffer, Event, Handle
from anycomm.plugin._backend import Stepping

_copy_stream = cache(new_stream)
"""For the asynchronous calls of backends that know no streams. No copy on it waits for a peer."""


class _Framework(NamedTuple):
    home: DeviceMemory
    """The stream that it was on at the call."""
    copier: DeviceMemory
    """The stream on which its arrays are copied."""


class _Staged(NamedTuple):
    view: View
    flat: View
    """`view`, or a contiguous array beside it if it is strided on a device."""
    data: Buffer
    """What the backend is given."""
    copier: DeviceMemory | None
    """None for a host array."""


class DeviceStaging(Staging):
    """`device` is the communicator's, and `framework` allocates there.

    `native` is false if anycomm itself computes on the buffers, which it does best on the host.
    `aside` is true for an asynchronous call, and `blocker` names one that waits for the device.
    """

    def __init__(
        self,
        device: Device,
        framework: str | None,
        driver: Driver,
        views: Sequence[View],
        native: bool,
        aside: bool,
        blocker: str | None,
    ) -> None:
        self._aside = aside
        self._frameworks: dict[tuple[ArrayAdapter, Device], _Framework] = {}
        self._arrays: list[_Staged] = []  # kept until the device is done with the call
        self._loads: list[_Staged] = []
        self._stores: list[_Staged] = []
        self._produced: list[Event] = []
        there = [view for view in views if view.device == device]
        on_device = (native and there and len(there) == len(views)) or not driver.addresses_host
        if driver.addresses_device and on_device:
            assert framework
            adapter = there[0].kind.adapter if there else adapter_named(framework)
            if driver.streams is None:
                self.memory = self._framework(adapter, device).copier
            else:
                if any(view.nbytes and view.device == CPU for view in views):
                    blocker = blocker or "a call on host arrays"
                self.use = use = driver.streams.use(adapter, aside, blocker)
                self.memory = DeviceMemory(adapter, device, use.stream, driver.streams.marker)
        for view in views:  # so that a refusal comes before any work is enqueued
            if view.nbytes and view.device != CPU:
                self._framework(view.kind.adapter, view.device)

    def _framework(self, adapter: ArrayAdapter, device: Device) -> _Framework:
        if found := self._frameworks.get((adapter, device)):
            return found
        use, home = self.use, adapter.current_stream(device)
        if use is None:
            if adapter.capturing(device, home):
                raise capture_error("a call on a backend that is not stream-ordered")
            stream = (_copy_stream(adapter, device) if self._aside else None) or home
        else:
            stream = use.stream
            if adapter is not use.adapter:
                if adapter.capturing(device, home) != bool(use.capture):
                    raise RuntimeError("only some of this call's frameworks are capturing a graph")
                use.others = [*(use.others or ()), adapter]
        found = _Framework(*(DeviceMemory(adapter, device, each) for each in (home, stream)))
        self._frameworks[adapter, device] = found
        return found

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
        memory, flat, copier = self.memory, view, None
        if not view.nbytes:
            return _Staged(view, view, view.buffer, None)
        if view.device != CPU:
            home, copier = self._framework(view.kind.adapter, view.device)
            if not view.contiguous:
                with home.current():
                    flat = contiguous_like(view)
            if self.use is None:  # another thread may do the copying, on a stream of its own
                self._produced.append(home.mark())
            elif home.stream != copier.stream:
                home.mark().order(copier.stream)
        in_place = flat.contiguous and flat.device == memory.device
        self.crosses_devices |= view.device != memory.device
        staged = _Staged(
            view, flat, flat.buffer if in_place else memory.allocate(view.nbytes), copier
        )
        self._arrays.append(staged)
        return staged

    def _load_in_turn(self, staged: _Staged) -> None:
        # A stream keeps the order by itself. A copy to it may also block behind a stuck kernel,
        # and must not hold the communicator's lock meanwhile, or nothing could abort that kernel.
        if self.use is None:
            self._loads.append(staged)
        else:
            self._copy_in(staged)

    def _copy_in(self, staged: _Staged) -> None:
        view, flat, data, copier = staged
        if not view.nbytes:
            return
        if copier is not None:
            if view.stands_in or flat is not view:
                with copier.current():
                    view.kind.adapter.assign(flat.array, view.given)
            copier.copy(data, flat.buffer)
            return
        if view.stands_in:
            view.kind.adapter.assign(view.array, view.given)
        here = view.buffer
        if not view.contiguous:
            here = data if data.device == CPU else buffer.allocate(view.nbytes)
            pack(here, view)
        self.memory.copy(data, here)

    def load(self) -> Handle | None:
        return Steps(self._load()) if self.use is None else None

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
        if self.use is None:
            yield from memory.settle()
        for view, flat, data, copier in stores:
            if not view.nbytes:
                continue
            if copier is None:
                if data.device != CPU or not view.contiguous:
                    unpack(view, (yield from memory.download(data)))
                if view.stands_in:
                    view.kind.adapter.assign(view.given, view.array)
                continue
            copier.copy(flat.buffer, data)
            if view.stands_in or flat is not view:
                with copier.current():
                    view.kind.adapter.assign(view.given, flat.array)
            if self.use is None:
                yield from copier.settle()  # `wait` may be called on another stream
        if self.use is not None and not self.use.aside:
            for home, copier in self._frameworks.values():
                if home.stream != copier.stream:
                    copier.mark().order(home.stream)
