"""jax.Array as an anycomm array."""

import math
from typing import Any

import jax
import numpy as np

from anycomm.plugin import ArrayAdapter, Device

ALIGNMENT = 64  # XLA copies memory that is aligned any less


class JaxArrays(ArrayAdapter):
    immutable = True

    def export(self, array: Any) -> Any:
        if isinstance(array, jax.core.Tracer):
            raise TypeError(
                "this array is being traced, as by jax.jit or jax.grad, and has no values yet; "
                "make the call outside the traced function, or through io_callback"
            )
        return np.asarray(array)  # waits until it is computed; on one CPU device, copies nothing

    def empty(self, shape: tuple[int, ...], dtype: str, device: Device) -> Any:
        if not hasattr(jax.numpy, dtype):
            raise TypeError(f"JAX has no dtype {dtype}")
        kind = np.dtype(dtype)
        if jax.dtypes.canonicalize_dtype(kind) != kind:  # or JAX would narrow it, in silence
            raise TypeError(f"JAX has no dtype {dtype} unless jax_enable_x64 is set")
        memory = np.empty(math.prod(shape) * kind.itemsize + ALIGNMENT, np.uint8)
        return np.ndarray(shape, kind, memory, -memory.ctypes.data % ALIGNMENT)

    def freeze(self, arrays: list[Any], likes: list[Any]) -> list[Any]:
        shardings = list(map(_sharding, arrays, likes))
        # A result is committed to its device only if its argument is, or jit would compile again.
        free = (like.devices() for like in likes if like is not None and not like.committed)
        device, *_ = next(free, None) or jax.local_devices(backend="cpu")
        with jax.default_device(device):
            return list(jax.device_put(arrays, shardings, may_alias=True))

    def is_plain(self, array: Any) -> bool:
        return not (isinstance(array, jax.core.Tracer) or array.weak_type)


def _sharding(array: Any, like: Any) -> Any:
    if like is None or not like.committed:
        return None
    fits = like.shape == array.shape or like.sharding.is_fully_replicated
    return like.sharding if fits else None
