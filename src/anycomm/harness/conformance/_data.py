"""Test data that depends on rank and position, and how near a result must be to the reference."""

import math
from collections.abc import Sequence

import numpy as np

from anycomm import _dtypes
from anycomm._dtypes import numpy_dtype
from anycomm.harness.operations import Array, Shape


def values(
    key: Sequence[int], shape: Shape, dtype: str, reduction: str | None = None, size: int = 1
) -> Array:
    """Random bits for data that is only moved; for a reduction, values that expose a wrong one."""
    rng = np.random.default_rng(key)
    kind, count = numpy_dtype(dtype), math.prod(shape)
    if dtype == "bool":
        rare = rng.random(count) < 1 / max(size, 2)  # so that "or" and "and" come out both ways
        return (~rare if reduction in ("prod", "min") else rare).reshape(shape)
    if reduction is None or "int" in dtype:
        words = rng.bit_generator.random_raw(-(-count * kind.itemsize // 8))
        bits = words.view(kind)[:count]
        return (bits | 1 if reduction == "prod" else bits).reshape(shape)
    # Near enough to 1 that a product over any number of ranks fits float16.
    parts = rng.uniform(-1, 1, (2, count))
    real = np.copysign(1 + parts[0] / max(2, size / 4), parts[1])
    return np.asarray(real + 1j * parts[1] if kind.kind == "c" else real, kind).reshape(shape)


def bound(terms: Sequence[Array], reduction: str | None) -> Array | None:
    """The error allowed in each element of a reduction; None if the result must be exact."""
    dtype = terms[0].dtype
    if reduction not in ("sum", "prod", "avg") or dtype.kind in "biu":
        return None
    magnitudes = np.abs(_widened(np.stack(terms)))
    scale = magnitudes.prod(axis=0) if reduction == "prod" else magnitudes.sum(axis=0)
    factor = 1 if reduction == "avg" else len(terms)
    return np.asarray(factor * _dtypes.epsilon(np.dtype(dtype)) * scale)


def _widened(array: Array) -> Array:
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def wrong_elements(got: Array, expected: Array, tolerance: Array | None = None) -> Array:
    """The flat indices at which two arrays of one shape and dtype differ."""
    if tolerance is not None:
        with np.errstate(all="ignore"):
            return np.flatnonzero(~(np.abs(_widened(got) - _widened(expected)) <= tolerance))
    ours, theirs = (np.ascontiguousarray(a).reshape(-1).view(np.uint8) for a in (got, expected))
    if np.array_equal(ours, theirs):
        return np.empty(0, np.intp)
    return np.flatnonzero((ours != theirs).reshape(got.size, -1).any(axis=1))


def difference(got: Array, expected: Array, tolerance: Array | None = None) -> str | None:
    """The first wrong element, in words. Without a tolerance the bits must match, NaNs too."""
    if (got.shape, got.dtype) != (expected.shape, expected.dtype):
        found, wanted = (label(array.dtype.name, array.shape) for array in (got, expected))
        return f"is {found}, not {wanted}"
    wrong = wrong_elements(got, expected, tolerance)
    if not wrong.size:
        return None
    index = tuple(int(i) for i in np.unravel_index(wrong[0], got.shape))
    found, wanted = str(got[index]), str(expected[index])
    if found == wanted:
        found += f" (bytes {got[index].tobytes().hex()})"
        wanted += f" (bytes {expected[index].tobytes().hex()})"
    if tolerance is not None:
        wanted += f" ± {float(tolerance[index]):.2g}"
    return f"has {found} at {list(index)}, expected {wanted} ({wrong.size} of {got.size} wrong)"


def label(dtype: str, shape: Shape) -> str:
    return f"{dtype}[{','.join(map(str, shape))}]"
