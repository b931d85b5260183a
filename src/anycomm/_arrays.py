"""Finds the adapter for an array, and converts between frameworks."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from anycomm._device import CPU, Device
from anycomm._dtypes import ITEMSIZE, numpy_dtype
from anycomm._native import buffer as native
from anycomm._native.buffer import Buffer, Kind, View
from anycomm.plugin import ArrayAdapter, ArrayInfo
from anycomm.plugin._registry import registry


class NumpyAdapter(ArrayAdapter):
    """Also stands for array types that no plugin claims."""

    def empty(self, shape: tuple[int, ...], dtype: str, device: Device) -> Any:
        return np.empty(shape, numpy_dtype(dtype))

    def is_plain(self, array: Any) -> bool:
        return type(array) is np.ndarray


_NUMPY = ArrayInfo("numpy", 1, NumpyAdapter, ("numpy.ndarray",))


def frameworks() -> list[ArrayInfo]:
    return [_NUMPY, *(entry.info for entry in registry().arrays if entry.info)]


@cache
def info_named(name: str) -> ArrayInfo:
    for info in frameworks():
        if info.name == name:
            return info
    known = ", ".join(info.name for info in frameworks())
    raise ValueError(f"there is no array framework named {name!r}; use one of {known}")


@cache
def adapter_named(name: str) -> ArrayAdapter:
    try:
        return info_named(name).factory()
    except ImportError as error:
        raise ValueError(f"{name} arrays need a package that can't be imported: {error}") from error


def claimant(array_type: type) -> ArrayInfo | None:
    names = {f"{base.__module__}.{base.__qualname__}" for base in array_type.__mro__}
    return next((info for info in frameworks() if names.intersection(info.types)), None)


def _classify(array_type: type) -> Kind:
    info = claimant(array_type) or _NUMPY
    adapter = adapter_named(info.name)

    def override(method: str) -> Any:
        inherited = getattr(type(adapter), method) is getattr(ArrayAdapter, method)
        return None if inherited else getattr(adapter, method)

    memory = next((kind for kind in info.memory if kind != "cpu"), None)
    return Kind(array_type, info.name, adapter, memory, override("export"), override("written"))


native.classify_with(_classify)


def adapter_of(array: object) -> ArrayAdapter:
    return native.kind(array).adapter


def framework_of(array: object) -> str:
    return native.kind(array).name


def view_of(array: Any) -> View:
    """A view of the array or, if its adapter won't export it, of a copy."""
    view = native.view(array)
    if view is not None:
        return view
    kind = native.kind(array)
    device_type, index = array.__dlpack_device__()
    device = CPU if device_type in (1, 3) else Device(f"{kind.memory}:{index}")
    dtype = str(array.dtype).rpartition(".")[2].lower()
    if dtype not in ITEMSIZE:
        raise TypeError(f"dtype {array.dtype} is not supported")
    copy = new_array(kind.adapter, tuple(array.shape), dtype, device)
    kind.adapter.assign(copy.array, array)
    return copy


def new_array(adapter: ArrayAdapter, shape: tuple[int, ...], dtype: str, device: Device) -> View:
    view = native.view(adapter.empty(shape, dtype, device))
    if view is None or not view.contiguous or view.dtype != dtype:
        raise TypeError(f"{type(adapter).__name__} did not make a contiguous {dtype} array")
    if view.buffer.nbytes >= 4 << 20:
        native.prefer_huge_pages(view.buffer)
    return view


class _Layout:
    def __init__(self, view: View) -> None:
        self.view = view
        self.__array_interface__ = {
            "version": 3,
            "data": (view.buffer.address, False),
            "shape": view.shape,
            "strides": view.strides,
            "typestr": "<c16" if view.dtype == "complex128" else f"=u{ITEMSIZE[view.dtype]}",
        }


def raw(view: View) -> NDArray[Any]:
    """NumPy's view of a non-empty array's bits. Of device memory, only its layout is of use."""
    return np.asarray(_Layout(view))


def shaped_like(data: Buffer, strided: NDArray[Any]) -> NDArray[Any]:
    return np.frombuffer(memoryview(data), strided.dtype).reshape(strided.shape)


def dense(view: View) -> View:
    """A contiguous copy of a device array, made on the current stream; or itself."""
    if view.contiguous:
        return view
    copy = new_array(view.kind.adapter, view.shape, view.dtype, view.device)
    view.kind.adapter.assign(copy.array, view.array)
    return copy


def read_into(data: Buffer, view: View) -> None:
    """Copy any array's elements, in order, into host memory."""
    if not data.nbytes:
        return
    if view.device != CPU:
        adapter = view.kind.adapter
        with adapter.using(view.device, adapter.current_stream(view.device)):
            adapter.copy(data, dense(view).buffer)
    elif view.contiguous:
        native.copy(data, view.buffer)
    else:
        strided = raw(view)
        np.copyto(shaped_like(data, strided), strided)


def fill_from(view: View, data: Buffer) -> None:
    """Copy host memory into a contiguous array, anywhere."""
    if view.device == CPU:
        native.copy(view.buffer, data)
    elif data.nbytes:
        adapter = view.kind.adapter
        with adapter.using(view.device, adapter.current_stream(view.device)):
            adapter.copy(view.buffer, data)


class Description(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    device: Device


def describe(array: object) -> Description:
    view = view_of(array)
    return Description(view.shape, view.dtype, view.device)


def to_numpy(array: object) -> NDArray[Any]:
    view = view_of(array)
    copy = new_array(adapter_named("numpy"), view.shape, view.dtype, CPU)
    read_into(copy.buffer, view)
    result: NDArray[Any] = copy.array
    return result


def from_numpy(array: NDArray[Any], framework: str, device: str = CPU) -> Any:
    source = view_of(np.require(array, requirements=["C", "A"]))
    copy = new_array(adapter_named(framework), source.shape, source.dtype, Device(device))
    fill_from(copy, source.buffer)
    return copy.array
