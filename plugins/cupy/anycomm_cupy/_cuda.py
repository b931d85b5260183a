"""The current device, and events."""

from contextlib import AbstractContextManager, nullcontext
from typing import final

from cupy.cuda import driver, runtime

_NOT_READY = 600  # cudaErrorNotReady
_STAY = nullcontext()


@final
class _Visit:
    __slots__ = ("_home", "_index")

    def __init__(self, index: int) -> None:
        self._index = index

    def __enter__(self) -> None:
        # A new thread's device reads as 0, and going back there would create a context on it.
        self._home = runtime.getDevice() if driver.ctxGetCurrent() else None
        runtime.setDevice(self._index)

    def __exit__(self, *_: object) -> None:
        if self._home is not None:
            runtime.setDevice(self._home)


def on_device(index: int) -> AbstractContextManager[None]:
    """Make a GPU current on this thread, touching no other."""
    return _STAY if runtime.getDevice() == index else _Visit(index)


@final
class Event:
    """The point that a stream of the current device, `index`, has been given work up to."""

    __slots__ = ("_event", "_index", "_spare")

    def __init__(self, index: int, stream: int) -> None:
        self._index = index
        self._event = 0
        self._spare = _spare_events.setdefault(index, [])
        try:
            self._event = self._spare.pop()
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
        # Recording it again doesn't disturb a stream that already waits for it.
        if self._event:
            self._spare.append(self._event)


_spare_events: dict[int, list[int]] = {}
