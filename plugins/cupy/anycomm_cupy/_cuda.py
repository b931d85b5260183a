"""The current device."""

from contextlib import AbstractContextManager, nullcontext
from typing import final

from cupy.cuda import driver, runtime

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
