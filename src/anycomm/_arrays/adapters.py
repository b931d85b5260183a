"""Finds the adapter for an array type, or for a framework's name."""

from collections.abc import Iterator, Mapping
from functools import cache, partial
from typing import Any

import numpy as np

from anycomm._core.results import arrays_as_scalars, scalar_as_array
from anycomm._core.view import ArrayKind, classify_with, kind_of, new_array
from anycomm._device import Device
from anycomm.plugin import ArrayAdapter, ArrayInfo
from anycomm.plugin._registry import registry

SCALARS = (int, float, complex, np.generic)


class NumpyAdapter(ArrayAdapter):
    """Also stands for array types that no plugin claims."""

    def empty(self, shape: tuple[int, ...], dtype: str, device: Device) -> Any:
        return new_array(self, shape, dtype, device).array

    def is_plain(self, array: Any) -> bool:
        return type(array) is np.ndarray


_NUMPY = ArrayInfo("numpy", 1, NumpyAdapter, ("numpy.ndarray",))


def frameworks() -> Iterator[ArrayInfo]:
    """NumPy comes first, so finding it loads no plugin."""
    yield _NUMPY
    yield from (entry.info for entry in registry().arrays if entry.info)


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


def _classify(array_type: type) -> ArrayKind:
    info = claimant(array_type) or _NUMPY
    adapter = adapter_named(info.name)
    kind = partial(ArrayKind, array_type, info.name, adapter, info.memory)
    unclaimed = info is _NUMPY and array_type is not np.ndarray
    if unclaimed and issubclass(array_type, (Mapping, list, tuple)):
        return kind(is_container=True)
    if unclaimed and issubclass(array_type, SCALARS):
        return kind(export=scalar_as_array, freeze=arrays_as_scalars)

    def override(method: str) -> Any:
        inherited = getattr(type(adapter), method) is getattr(ArrayAdapter, method)
        return None if inherited else getattr(adapter, method)

    methods = {name: override(name) for name in ("export", "written", "as_strided")}
    return kind(
        **methods, freeze=adapter.freeze if adapter.immutable else None, unclaimed=unclaimed
    )


classify_with(_classify)


def adapter_of(array: object) -> ArrayAdapter:
    return kind_of(array).adapter


def framework_of(array: object) -> str:
    return kind_of(array).name
