"""The dtypes and reductions that every backend takes."""

from enum import StrEnum
from functools import cache
from importlib import import_module
from typing import Any, Literal, get_args

import numpy as np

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
# These are only moved. They are in DLPack's order, which lacks the last.
FLOAT8 = (
    "float8_e3m4",
    "float8_e4m3",
    "float8_e4m3b11fnuz",
    "float8_e4m3fn",
    "float8_e4m3fnuz",
    "float8_e5m2",
    "float8_e5m2fnuz",
    "float8_e8m0fnu",
    "float8_e5m3fnu",
)
# A dtype's position here is its code in compiled modules and in headers.
ALL_DTYPES = DTYPES + FLOAT8
ITEMSIZE = dict(zip(DTYPES, (1, 1, 2, 4, 8, 1, 2, 4, 8, 2, 2, 4, 8, 8, 16), strict=True))
ITEMSIZE |= dict.fromkeys(FLOAT8, 1)
Reduction = Literal["sum", "prod", "min", "max", "avg"]
REDUCTIONS: tuple[Reduction, ...] = get_args(Reduction)


class Bitwise(StrEnum):
    """Reductions that only an embedded communicator makes, so no outside backend is asked."""

    AND = "band"
    OR = "bor"
    XOR = "bxor"


# A reduction's position here is its code.
ALL_REDUCTIONS: tuple[str, ...] = (*REDUCTIONS, *(each.value for each in Bitwise))


@cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    if name == "bfloat16" or name in FLOAT8:
        import_module("ml_dtypes")  # it gives NumPy these names, and is slow to import
    return np.dtype(name)


@cache
def epsilon(dtype: np.dtype[Any]) -> float:
    """The gap between 1 and the next number."""
    return 2.0**-7 if dtype.name == "bfloat16" else float(np.finfo(dtype).eps)


def reductions_of(dtype: str) -> tuple[Reduction, ...]:
    if dtype in FLOAT8:
        return ()
    if dtype.startswith("complex"):
        return ("sum", "avg")
    return REDUCTIONS if "float" in dtype else REDUCTIONS[:-1]
