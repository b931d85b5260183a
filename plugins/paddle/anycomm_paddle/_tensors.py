"""Buffers as Paddle tensors, without a copy.

Paddle files the deleter of foreign memory under its address. Wrapping an address twice leaks the
first owner with `from_dlpack`, and aborts the process with `frombuffer`. So memory is wrapped once,
as a tensor that spans the address space, and each buffer is a slice of that, which is also ten
times quicker. A slice owns nothing: its buffer must outlive the work.
"""

import itertools
from collections.abc import Callable
from typing import Any

from anycomm.plugin import Buffer, Device
from anycomm_paddle._library import core, paddle

_SPAN = 1 << 57
# Each window starts at an address of its own, below any that a process is given.
_origins = itertools.count(16, 16)
_windows: dict[tuple[str, str, int], tuple[Callable[[int, int], Any], int]] = {}


def place_of(device: Device) -> Any:
    if device == "cpu":
        return paddle.CPUPlace()
    if device.kind != "cuda" or not paddle.is_compiled_with_cuda():
        raise ValueError(f"this build of Paddle has no tensors on {device}")
    return paddle.CUDAPlace(device.index)


def _window(device: str, dtype: str, misalignment: int) -> tuple[Callable[[int, int], Any], int]:
    origin = next(_origins) + misalignment
    memory = Buffer(origin, _SPAN, owner=None, dtype=dtype, device=device)
    dense = core.from_dlpack(memory.__dlpack__())
    made = paddle.Tensor(dense, place=dense._place())._slice, origin
    return _windows.setdefault((device, dtype, misalignment), made)


def tensor_of(buffer: Buffer) -> Any:
    """A flat tensor on the memory of `buffer`, which is not empty."""
    address, count = buffer.address, buffer.count
    itemsize = buffer.nbytes // count
    key = buffer.device, buffer.dtype, address % itemsize
    cut, origin = _windows.get(key) or _window(*key)
    start = (address - origin) // itemsize
    return cut(start, start + count)
