"""What a receiver must know of a tensor, and the header that tells it."""

import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, final

import numpy as np
from numpy.typing import NDArray

from anycomm._arrays import adapter_of, describe
from anycomm._dtypes import DTYPES

_MAX_DIMENSIONS = 64  # NumPy's limit


@final
@dataclass(frozen=True, init=False)
class Spec:
    """The shape and dtype of a link's tensors, and whether its activations arrive requiring grad.

    `dtype` is a name such as `"bfloat16"`, or any framework's dtype.
    """

    shape: tuple[int, ...]
    dtype: str
    requires_grad: bool

    def __init__(self, shape: Iterable[int], dtype: object, requires_grad: bool = False) -> None:
        try:
            sizes = tuple(map(operator.index, shape))
        except TypeError:
            raise TypeError(f"a shape is a sequence of integers; got {shape!r}") from None
        if len(sizes) > _MAX_DIMENSIONS or any(size < 0 for size in sizes):
            raise ValueError(
                f"a shape has at most {_MAX_DIMENSIONS} sizes, none of them negative; got {sizes}"
            )
        name = (dtype.__name__ if isinstance(dtype, type) else str(dtype)).rpartition(".")[2]
        if name not in DTYPES:
            raise TypeError(f"dtype {dtype!r} is not supported; use one of {', '.join(DTYPES)}")
        if requires_grad and "float" not in name and "complex" not in name:
            raise ValueError(f"a tensor of {name} can't require a gradient")
        vars(self).update(shape=sizes, dtype=name, requires_grad=bool(requires_grad))

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}{' requiring grad' * self.requires_grad}"


def spec_of(tensor: Any) -> Spec:
    shape, dtype, _ = describe(tensor)
    # Paddle lets an integer tensor claim a gradient, which no other framework could follow.
    inexact = "float" in dtype or "complex" in dtype
    return Spec(shape, dtype, inexact and adapter_of(tensor).requires_grad(tensor))


def blank_header() -> NDArray[np.int64]:
    return np.zeros(3 + _MAX_DIMENSIONS, np.int64)


def encode(spec: Spec) -> NDArray[np.int64]:
    header = blank_header()
    fields = DTYPES.index(spec.dtype), spec.requires_grad, len(spec.shape), *spec.shape
    header[: len(fields)] = fields
    return header


def decode(header: NDArray[np.int64]) -> Spec:
    dtype, requires_grad, ndim = header[:3].tolist()
    return Spec(header[3 : 3 + ndim].tolist(), DTYPES[dtype], requires_grad)
