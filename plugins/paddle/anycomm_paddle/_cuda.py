"""Paddle's streams and events, by the runtime's handles."""

import contextlib
import threading
import time
from collections.abc import Iterator
from typing import Any, final

from anycomm import CommError
from anycomm.plugin import Buffer, Device
from anycomm_paddle._library import core, paddle
from anycomm_paddle._tensors import place_of, tensor_of

_STUCK_SECONDS = 2.0

# Paddle keeps a bare pointer to the current stream's object, so these are never dropped.
_streams: dict[tuple[int, int], Any] = {}
# The current device and stream are the process's in Paddle, not the thread's.
_switching = threading.RLock()


def _stream(index: int, handle: int) -> Any:
    if (index, handle) not in _streams:
        _streams[index, handle] = (
            core._get_stream_from_external(handle, index)
            if handle
            else core._get_legacy_default_stream(index)
        )
    return _streams[index, handle]


def _set_device(index: int) -> None:
    """Point this thread's CUDA calls at a GPU.

    It is never undone: a new thread starts on GPU 0, and going back would make a context there.
    Paddle sets the device again before each of its own kernels.
    """
    core.set_cuda_current_device_id(index)


def bind(device: Device) -> None:
    paddle.device.set_device(place_of(device))
    _set_device(device.index)  # set_device leaves this to the next kernel


def current_stream(device: Device) -> int:
    with _switching:
        return int(core._get_current_stream(device.index).cuda_stream)


def new_stream(device: Device) -> int:
    with using(device, current_stream(device)):  # a stream is made on the current device
        stream = core.CUDAStream(device.index, 2)  # normal priority, and non-blocking
    _streams[device.index, stream.cuda_stream] = stream
    return int(stream.cuda_stream)


@contextlib.contextmanager
def using(device: Device, stream: int) -> Iterator[None]:
    index = device.index
    with _switching, contextlib.ExitStack() as undo:
        place = paddle.framework._current_expected_place_()
        if not (place.is_gpu_place() and place.get_device_id() == index):
            undo.callback(paddle.device.set_device, place)
            paddle.device.set_device(place_of(device))
        _set_device(index)
        before = core._get_current_stream(index)
        if before.cuda_stream != stream:
            core._set_current_stream(_stream(index, stream))
            undo.callback(core._set_current_stream, before)
        yield


@final
class Event:
    """An event recorded on the device's current stream."""

    __slots__ = ("_event", "_index", "stream")

    def __init__(self, device: Device) -> None:
        self._index = device.index
        _set_device(device.index)
        self._event = core.CUDAEvent()
        stream = core._get_current_stream(device.index)
        self._event.record(stream)
        self.stream: tuple[int, int] = device.index, stream.cuda_stream

    def done(self) -> bool:
        _set_device(self._index)
        return bool(self._event.query())

    def order(self, stream: int) -> None:
        _set_device(self._index)
        _stream(self._index, stream).wait_event(self._event)


abandoned: list[Event] = []
"""Events that follow the last work of failed channels, which Paddle can't cancel."""


def _wait_for_stream(device: Device) -> None:
    """Wait for the current stream. A channel may fail at any moment, and leave it stuck."""
    end = Event(device)
    limit = time.monotonic() + _STUCK_SECONDS
    while not end.done():  # Paddle's own wait holds the GIL
        if not any(event.stream == end.stream and not event.done() for event in abandoned):
            limit = time.monotonic() + _STUCK_SECONDS
        elif time.monotonic() > limit:
            raise CommError(
                f"Paddle's stream on {device} is stuck behind an NCCL call of a communicator that "
                "failed, and Paddle can't abort NCCL; restart the process"
            )
        time.sleep(0)


def copy(dst: Buffer, src: Buffer) -> None:
    if not dst.nbytes:
        return
    gpu = src.device if dst.device == "cpu" else dst.device
    waits = (dst.device == "cpu") != (src.device == "cpu")
    if waits:
        # Otherwise CUDA does this wait for pageable memory, and can't be interrupted.
        _wait_for_stream(gpu)
    # A blocking copy would run on the legacy stream, unordered with the current one.
    tensor_of(dst.view("uint8")).copy_(tensor_of(src.view("uint8")), False)
    if waits:
        _wait_for_stream(gpu)
