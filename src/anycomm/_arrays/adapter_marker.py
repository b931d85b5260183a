"""Follows the work of a stream-ordered backend through its framework's streams and events."""

from functools import cache, cached_property

from anycomm._device import Device
from anycomm.plugin import ArrayAdapter, Event, Handle


def new_stream(adapter: ArrayAdapter, device: Device) -> int | None:
    try:
        return adapter.new_stream(device)
    except NotImplementedError:  # its asynchronous calls then use the caller's
        return None


@cache
def _spare_streams(adapter: ArrayAdapter, device: Device) -> list[int]:
    """An adapter's streams last until the process ends, so those of closed channels are reused."""
    return []


class AdapterMark:
    """An event, and the backend's handles before it, which carry its errors."""

    expired = False

    def __init__(self, event: Event, handles: list[Handle]) -> None:
        self.finished = False
        self.order, self._waiting = event.order, [*handles, event]

    def done(self) -> bool:
        self._waiting = [handle for handle in self._waiting if not handle.done()]
        self.finished = not self._waiting
        return self.finished

    passed = done

    def recording(self) -> None:
        return None

    def set_deadline(self, seconds: float) -> None:
        """The progress thread minds it."""


class AdapterMarker:
    def __init__(self, adapter: ArrayAdapter, device: Device) -> None:
        self._adapter, self._device = adapter, device
        self._handles: list[Handle] = []
        self._last: dict[int, Event] = {}  # for each stream that may have unfinished work

    @cached_property
    def stream(self) -> int | None:
        spare = _spare_streams(self._adapter, self._device)
        return spare.pop() if spare else new_stream(self._adapter, self._device)

    def capture_on(self, stream: int) -> int:
        return self._adapter.capturing(self._device, stream)

    def _record(self, stream: int) -> Event:
        with self._adapter.using(self._device, stream):
            return self._adapter.record(self._device)

    def fork(self, stream: int) -> None:
        assert self.stream is not None
        self._record(stream).order(self.stream)

    def mark(self, stream: int) -> AdapterMark:
        if stream not in self._last:
            self._last = {each: event for each, event in self._last.items() if not event.done()}
        self._last[stream] = self._record(stream)
        handles, self._handles = self._handles, []
        return AdapterMark(self._last[stream], handles)

    def track(self, handle: Handle) -> None:
        self._handles.append(handle)

    def poll(self) -> None:
        """Its marks ask for themselves."""

    def launching(self) -> None:
        return None

    def is_idle(self) -> bool:
        return all(event.done() for event in self._last.values())

    def release(self) -> None:
        """The channel has ended, and is idle."""
        self._last.clear()
        if (stream := vars(self).pop("stream", None)) is not None:
            _spare_streams(self._adapter, self._device).append(stream)
