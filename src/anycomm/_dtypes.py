"""The dtypes and reductions that every backend takes."""

from functools import cache
from typing import Any, Literal, get_args

import numpy as np

# A dtype's position here is its code in compiled modules and in headers.
DTYPES = (
    "bool",
    "int8",
    "int16",
    "int32",
    "int64",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "float16",
    "bfloat16",
    "float32",
    "float64",
    "complex64",
    "complex128",
)
ITEMSIZE = dict(zip(DTYPES, (1, 1, 2, 4, 8, 1, 2, 4, 8, 2, 2, 4, 8, 8, 16), strict=True))
Reduction = Literal["sum", "prod", "min", "max", "avg"]
REDUCTIONS: tuple[Reduction, ...] = get_args(Reduction)


@cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    if name == "bfloat16":
        import ml_dtypes  # slow to import, and most programs never need it

        bfloat16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
        return bfloat16
    return np.dtype(name)


@cache
def epsilon(dtype: np.dtype[Any]) -> float:
    """The gap between 1 and the next number."""
    return 2.0**-7 if dtype.name == "bfloat16" else float(np.finfo(dtype).eps)


def reductions_of(dtype: str) -> tuple[Reduction, ...]:
    if dtype.startswith("complex"):
        return ("sum", "avg")
    return REDUCTIONS if "float" in dtype else REDUCTIONS[:-1]
