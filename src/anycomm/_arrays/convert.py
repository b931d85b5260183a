"""Copies between host memory and arrays of any framework, layout and device."""

from typing import Any, NamedTuple

from numpy.typing import NDArray

from anycomm._arrays.adapters import adapter_named
from anycomm._core.buffer import Buffer
from anycomm._core.streams import capture_error
from anycomm._core.view import View, new_array, pack, unpack, view_of
from anycomm._device import CPU, Device


def contiguous_like(view: View) -> View:
    """A new array of the same framework, shape, dtype and device."""
    return new_array(view.kind.adapter, view.shape, view.dtype, view.device)


def read_into(data: Buffer, view: View) -> None:
    """Copy any array's elements, in order, into host memory."""
    if view.device == CPU:
        pack(data, view)
    elif data.nbytes:
        adapter = view.kind.adapter
        stream = adapter.current_stream(view.device)
        if adapter.capturing(view.device, stream):
            raise capture_error("a copy of a device's array to the host")
        with adapter.using(view.device, stream):
            flat = view if view.contiguous else contiguous_like(view)
            if flat is not view:
                adapter.assign(flat.array, view.array)
            adapter.copy(data, flat.buffer)


def fill_from(view: View, data: Buffer) -> None:
    """Copy host memory into a contiguous array, anywhere."""
    if view.device == CPU:
        unpack(view, data)
    elif data.nbytes:
        adapter = view.kind.adapter
        with adapter.using(view.device, adapter.current_stream(view.device)):
            adapter.copy(view.buffer, data)


def snapshot(view: View) -> View:
    """A contiguous copy of the values as they are now, on the same device."""
    if view.device == CPU:
        copy = new_array(adapter_named("numpy"), view.shape, view.dtype, CPU)
        pack(copy.buffer, view)
        return copy
    copy = contiguous_like(view)
    view.kind.adapter.assign(copy.array, view.array)
    return copy


class Description(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    device: Device


def describe(array: object) -> Description:
    view = view_of(array)
    return Description(view.shape, view.dtype, view.device)


def _on_host(array: object) -> View:
    view = view_of(array)
    copy = new_array(adapter_named("numpy"), view.shape, view.dtype, CPU)
    read_into(copy.buffer, view)
    return copy


def to_numpy(array: object) -> NDArray[Any]:
    result: NDArray[Any] = _on_host(array).array
    return result


def from_numpy(array: NDArray[Any], framework: str, device: str = CPU) -> Any:
    source = view_of(array)
    source = source if source.contiguous else _on_host(array)
    copy = new_array(adapter_named(framework), source.shape, source.dtype, Device(device))
    fill_from(copy, source.buffer)
    return copy.value
