"""The current device, and events."""

from contextlib import AbstractContextManager, nullcontext
from typing import final

from cupy.cuda import driver, runtime

_NOT_READY = 600  # cudaErrorNotReady
_NO_SWITCH = nullcontext()


@final
class _DeviceSwitch:
    __slots__ = ("_index", "_previous")

    def __init__(self, index: int) -> None:
        self._index = index

    def __enter__(self) -> None:
        # A new thread's device reads as 0, and going back there would create a context on it.
        self._previous = runtime.getDevice() if driver.ctxGetCurrent() else None
        runtime.setDevice(self._index)

    def __exit__(self, *_: object) -> None:
        if self._previous is not None:
            runtime.setDevice(self._previous)


def on_device(index: int) -> AbstractContextManager[None]:
    """Make a GPU current on this thread, touching no other."""
    return _NO_SWITCH if runtime.getDevice() == index else _DeviceSwitch(index)


@final
class Event:
    """An event recorded on `stream`. The GPU `index` must be the current device."""

    __slots__ = ("_event", "_index", "_pool")

    def __init__(self, index: int, stream: int) -> None:
        self._index = index
        self._event = 0
        self._pool = _event_pools.setdefault(index, [])
        try:
            self._event = self._pool.pop()
        except IndexError:
            self._event = runtime.eventCreateWithFlags(runtime.eventDisableTiming)
        runtime.eventRecord(self._event, stream)

    def done(self) -> bool:
        with on_device(self._index):
            status: int = runtime.eventQuery(self._event)
        # CuPy's own Event.done reads a failed device as "not yet", for ever.
        if status not in (0, _NOT_READY):
            raise runtime.CUDARuntimeError(status)
        return status == 0

    def order(self, stream: int) -> None:
        with on_device(self._index):  # stream 0 is the current device's
            runtime.streamWaitEvent(stream, self._event)

    def __del__(self) -> None:
        # Reuse is safe: recording an event again doesn't affect a stream that already waits for it.
        if self._event:
            self._pool.append(self._event)


_event_pools: dict[int, list[int]] = {}
