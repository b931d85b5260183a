"""The part of an array adapter that is the same for every CUDA framework."""

from anycomm.plugin import ArrayAdapter, Device, Event
from anycomm_nccl._cuda import Relaxed, device_uuid, gpu

__all__ = ["CudaArrays", "Relaxed"]


class CudaArrays(ArrayAdapter):
    """A subclass's `using` should enter `Relaxed`, since the progress thread may be its caller."""

    def device_uuid(self, device: Device) -> str | None:
        return device_uuid(device.index)

    def capturing(self, device: Device, stream: int) -> bool:
        return gpu(device.index).capturing(stream)

    def new_stream(self, device: Device) -> int:
        return gpu(device.index).new_stream()

    def record(self, device: Device) -> Event:
        return gpu(device.index).record(self.current_stream(device))
