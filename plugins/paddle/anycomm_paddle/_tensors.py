"""Buffers as Paddle tensors, without a copy.

Paddle stores the deleter of foreign memory in a table keyed by address. Wrapping an address twice
leaks the first owner with `from_dlpack`, and aborts the process with `frombuffer`. So memory is
wrapped once, as a window that spans the address space, and each buffer is a slice of that. A slice
owns nothing: its buffer must outlive the work, and the slice may be kept for the next buffer at
that address. Slices are not for users: `numpy()` would try to copy the whole window.
"""

import itertools
from functools import cache, lru_cache
from typing import Any

from anycomm.plugin import Buffer, Device
from anycomm_paddle._library import core, paddle

_SPAN = 1 << 62
# Each window starts at an address of its own, below any that a process is given.
_origins = itertools.count(16, 16)


def place_of(device: Device) -> Any:
    if device == "cpu":
        return paddle.CPUPlace()
    if device.kind != "cuda" or not paddle.is_compiled_with_cuda():
        raise ValueError(f"this build of Paddle has no tensors on {device}")
    return paddle.CUDAPlace(device.index)


@cache
def _window(device: str, dtype: str, misalignment: int) -> tuple[Any, int]:
    origin = next(_origins) + misalignment
    memory = Buffer(origin, _SPAN, owner=None, dtype=dtype, device=device)
    return core.from_dlpack(memory.__dlpack__()), origin


@lru_cache(maxsize=1024)
def _slice(address: int, nbytes: int, dtype: str, device: str) -> Any:
    count = Buffer(address, nbytes, owner=None, dtype=dtype).count
    itemsize = nbytes // count
    window, origin = _window(device, dtype, address % itemsize)
    start = (address - origin) // itemsize
    # Without a place, the constructor would copy it to the current device.
    return paddle.Tensor(window._slice(start, start + count), window._place())


def tensor_of(buffer: Buffer) -> Any:
    """A flat tensor on the memory of `buffer`, which is not empty."""
    return _slice(buffer.address, buffer.nbytes, buffer.dtype, buffer.device)


def rows_of(buffer: Buffer, count: int) -> list[Buffer]:
    step = buffer.nbytes // count
    return [buffer[start : start + step] for start in range(0, buffer.nbytes, step)]
