"""The tensors of a build for ROCm, whose "cuda" devices have no CUDA driver behind them."""

from contextlib import nullcontext

import torch

from anycomm.plugin import ArrayAdapter, Device
from anycomm_torch._arrays import TorchArrays, stream_of


class _Event:
    __slots__ = ("_device", "_event")

    def __init__(self, device: Device) -> None:
        self._device = device
        self._event = torch.cuda.Event()
        self._event.record(torch.cuda.current_stream(device.index))

    def done(self) -> bool:
        with torch.cuda.device(self._device.index):  # a new thread would make a context on GPU 0
            return bool(self._event.query())

    def order(self, stream: int) -> None:
        self._event.wait(stream_of(self._device, stream))


class RocmArrays(TorchArrays):
    _relaxed = nullcontext
    device_uuid, capturing = ArrayAdapter.device_uuid, ArrayAdapter.capturing

    def new_stream(self, device: Device) -> int:
        return int(torch.cuda.Stream(device.index).cuda_stream)

    def record(self, device: Device) -> _Event:
        return _Event(device)
