"""Gives each thread a current stream of its own, where Paddle has one for the process.

Paddle's is switched, under a lock, only while one of its operations is enqueued. So no thread waits
for the device with the lock held, however long it stays in `using`.
"""

import contextlib
import ctypes
import threading
from collections.abc import Iterator
from functools import cache
from typing import Any

from anycomm.plugin import Buffer, Device
from anycomm_nccl.arrays import Relaxed
from anycomm_paddle._library import core, paddle
from anycomm_paddle._tensors import place_of


class _Thread(threading.local):
    def __init__(self) -> None:
        self.streams: dict[int, int] = {}
        """The stream that `using` has chosen, by the device's index."""


_thread = _Thread()
_switching = threading.RLock()


@cache  # Paddle keeps a bare pointer to the current stream's object
def _stream(index: int, handle: int) -> Any:
    if handle:
        return core._get_stream_from_external(handle, index)
    return core._get_legacy_default_stream(index)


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
    chosen = _thread.streams.get(device.index)
    if chosen is not None:
        return chosen
    with _switching:
        return int(core._get_current_stream(device.index).cuda_stream)


@contextlib.contextmanager
def using(device: Device, stream: int) -> Iterator[None]:
    before = _thread.streams
    _thread.streams = {**before, device.index: stream}
    try:
        with Relaxed():
            yield
    finally:
        _thread.streams = before


@contextlib.contextmanager
def enqueuing(device: Device) -> Iterator[None]:
    """Paddle's operations go to this thread's stream on `device`, and allocate in its order."""
    if device == "cpu":
        yield
        return
    index, wanted = device.index, place_of(device)
    with _switching, contextlib.ExitStack() as undo:
        place = paddle.framework._current_expected_place_()
        if not (place.is_gpu_place() and place.get_device_id() == index):
            undo.callback(paddle.device.set_device, place)
            paddle.device.set_device(wanted)
        _set_device(index)
        before, stream = core._get_current_stream(index), current_stream(device)
        if before.cuda_stream != stream:
            core._set_current_stream(_stream(index, stream))
            undo.callback(core._set_current_stream, before)
        yield


@cache
def _driver() -> ctypes.CDLL:
    library, word = ctypes.CDLL("libcuda.so.1"), ctypes.c_size_t
    library.cuMemcpyAsync.argtypes = [word] * 4
    library.cuStreamSynchronize.argtypes = [word]
    return library


def copy(dst: Buffer, src: Buffer) -> None:
    """Through the driver: a copy to or from the host waits, and Paddle's would need the lock."""
    if not dst.nbytes:
        return
    device = src.device if dst.device == "cpu" else dst.device
    stream = current_stream(device)
    _set_device(device.index)
    status = _driver().cuMemcpyAsync(dst.address, src.address, dst.nbytes, stream)
    if "cpu" in (dst.device, src.device):
        status = status or _driver().cuStreamSynchronize(stream)
    if status:
        raise RuntimeError(f"a copy from {src.device} to {dst.device} gave CUDA error {status}")
