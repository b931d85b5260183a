"""Arrays in any framework and layout, surrounded by guard bytes that detect stray writes."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from anycomm import _arrays
from anycomm._arrays.convert import fill_from
from anycomm._core.view import view_of
from anycomm._device import Device
from anycomm.harness.conformance._data import difference, label, wrong_elements
from anycomm.harness.operations import Array, Shape

FILL = 0xA5
GUARD_BYTES = 64

# Each takes flat memory of twice the array's length, in any framework, and gives a view of it.
LAYOUTS: dict[str, Callable[[Any, Shape], Any]] = {
    "stepped": lambda flat, shape: flat.reshape((*shape[:-1], 2 * shape[-1]))[..., ::2],
    "columns": lambda flat, shape: flat.reshape((*shape[:-1], 2 * shape[-1]))[..., : shape[-1]],
    "transposed": lambda flat, shape: _transposed(_dense(flat, shape[::-1])),
    "reversed": lambda flat, shape: _dense(flat, shape)[::-1],
}


def _dense(flat: Any, shape: Shape) -> Any:
    return flat[: math.prod(shape)].reshape(shape)


def _transposed(array: Any) -> Any:
    # torch and Paddle warn about `.T` beyond two dimensions, and Paddle's copies.
    axes = list(reversed(range(len(array.shape))))
    return array.permute(axes) if hasattr(array, "permute") else array.transpose(axes)


@cache
def has_views(framework: str, device: Device, dtype: np.dtype[Any]) -> bool:
    """Whether arrays can be sliced. A plugin's may not be, nor Paddle's wide unsigned dtypes."""
    if _arrays.adapter_named(framework).immutable:  # whose slices are copies
        return False
    array = _arrays.from_numpy(np.zeros(4, dtype), framework, device)
    try:
        array[1:3].reshape((2, 1))
    except Exception:
        return False
    return True


def blank(shape: Shape, dtype: np.dtype[Any]) -> Array:
    """What a destination holds before the call."""
    return np.full(math.prod(shape) * dtype.itemsize, FILL, np.uint8).view(dtype).reshape(shape)


class GuardedArray:
    """`array` is a view into a larger allocation, of which a NumPy copy is kept for comparison."""

    def __init__(
        self,
        content: Array,
        framework: str,
        device: Device,
        layout: str = "contiguous",
        *,
        aligned: bool = True,
    ) -> None:
        self.content = content
        self._where = framework, device
        shape, guard = content.shape, GUARD_BYTES // content.itemsize + (not aligned)
        length = content.size if layout == "contiguous" else 2 * content.size
        view = LAYOUTS.get(layout, _dense)
        self._view: Callable[[Any], Any] = lambda base: view(base[guard : guard + length], shape)
        self._start = guard
        self._mirror = blank((length + 2 * guard,), content.dtype)
        self._view(self._mirror)[...] = content
        self._base = _arrays.from_numpy(self._mirror, framework, device)
        if not has_views(framework, device, content.dtype):  # guard bytes need views
            self._view, self._start, self._mirror = (lambda base: base), 0, content.copy()
            self._base = _arrays.from_numpy(content, framework, device)
        self.array: Any = self._view(self._base)

    def __str__(self) -> str:
        return label(self.content.dtype.name, self.content.shape)

    def fault(self, expected: Array | None = None, tolerance: Array | None = None) -> str | None:
        """What is wrong with the array or its guard bytes, in words; None if nothing is.

        `expected` defaults to the array's original content.
        """
        now = _arrays.to_numpy(self._base)
        if expected is None:
            if changed := difference(self._view(now), self.content):
                return f"was modified: it {changed}"
        elif wrong := difference(self._view(now), expected, tolerance):
            return wrong
        self._view(now)[...] = self.content
        stray = wrong_elements(now, self._mirror)
        if stray.size:
            offset = int(stray[0]) - self._start
            return f"had memory outside it written, at offset {offset} from its first element"
        return None

    def refill(self, content: Array) -> None:
        """Give the array other values, in the same memory."""
        self.content = content
        self._view(self._mirror)[...] = content
        fill_from(view_of(self._base), view_of(self._mirror).buffer)

    def overwrite(self) -> None:
        """Zero the memory, as a caller may once a send is complete."""
        zeros = _arrays.from_numpy(np.zeros_like(self._mirror), *self._where)
        _arrays.adapter_of(self._base).assign(self._base, zeros)
