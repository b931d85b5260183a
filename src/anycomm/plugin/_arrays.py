"""What an array framework implements."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from typing import Any, Protocol

from anycomm._core.buffer import Buffer
from anycomm._device import Device


class Event(Protocol):
    """A point on a device's stream."""

    def done(self) -> bool:
        """Whether the device has passed it. Never blocks."""

    def order(self, stream: int) -> None:
        """Make later work on `stream` wait for it."""


class ArrayAdapter(ABC):
    """One framework's arrays. For host memory only `empty` is required.

    The core reads an array's memory itself, through DLPack or the buffer protocol, and handles
    any layout on the host.
    """

    immutable = False
    """True if its arrays must never be written. Where a call would write one, it gives a new one:
    `empty` then makes a writable array of another type, such as NumPy's, and `freeze` takes it."""

    @abstractmethod
    def empty(self, shape: tuple[int, ...], dtype: str, device: Device) -> Any:
        """A new, contiguous, writable array. Raises TypeError for a dtype the framework lacks."""

    def freeze(self, arrays: list[Any], likes: list[Any]) -> list[Any]:
        """The immutable arrays for a call's arrays from `empty`, which are filled and may be kept.

        `likes` has the argument that each answers, whose shape may differ, or None if it has none.
        """
        raise NotImplementedError

    def export(self, array: Any) -> Any:
        """`array`, or an alias of its memory that the framework is willing to export.

        None if the memory doesn't hold the values as they read, as under a lazy conjugate; the
        core then goes through `assign`, and reads the array's `shape`, `dtype` and
        `__dlpack_device__()`. It is called for every array of every call.
        """
        return array

    def assign(self, dst: Any, src: Any) -> None:
        """Copy between two arrays of one shape, dtype and device, outside autograd."""
        dst[...] = src

    def written(self, array: Any) -> None:  # noqa: B027
        """Note that the array's memory is being written behind the framework's back."""

    def requires_grad(self, array: Any) -> bool:
        return False

    def require_grad(self, array: Any) -> None:  # noqa: B027
        """Make a new array a leaf that collects a gradient."""

    def is_plain(self, array: Any) -> bool:
        """Whether shape, dtype, values and `requires_grad` are all there is to this array.

        Inside an object such arrays travel out of band; any others are left to their own pickling.
        """
        return True

    def as_strided(self, array: Any, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
        """An alias that starts at the array's first element, outside autograd.

        `strides` count elements. Without this method, arrays inside objects arrive row-major.
        """
        raise NotImplementedError

    # Device memory. Streams are the runtime's own handles, with 0 for the default stream.

    def device_count(self, kind: str) -> int:
        """The number of devices of this kind that the process sees. Creates no context."""
        return 0

    def device_uuid(self, device: Device) -> str | None:
        """What tells it from its host's other devices, in every process. Creates no context.

        Without it, devices are told apart by their numbers and CUDA_VISIBLE_DEVICES.
        """
        return None

    def bind(self, device: Device) -> None:
        """Make `device` the framework's current one."""
        raise NotImplementedError

    def current_stream(self, device: Device) -> int:
        raise NotImplementedError

    def capturing(self, device: Device, stream: int) -> bool:
        """Whether the stream's work is going into a graph. Calls that would block then refuse."""
        return False

    def new_stream(self, device: Device) -> int:
        """A stream that doesn't synchronise with the default one, valid until the process ends."""
        raise NotImplementedError

    def using(self, device: Device, stream: int) -> AbstractContextManager[object]:
        """Make both current on this thread, for the methods below and `empty` and `assign`."""
        raise NotImplementedError

    def record(self, device: Device) -> Event:
        """The point that the current stream has been given work up to."""
        raise NotImplementedError

    def copy(self, dst: Buffer, src: Buffer) -> None:
        """Copy bytes to, from or within device memory, in the current stream's order.

        On return a host `src` is free to reuse, and a host `dst` is filled.
        """
        raise NotImplementedError

    def reduce(self, dst: Buffer, src: Buffer, reduction: str) -> bool:
        """Enqueue `dst = reduction(dst, src)`; False if it can't, and the core uses the host."""
        return False
