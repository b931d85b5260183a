from typing import Any, TypeVar

import numpy as np

_Array = TypeVar("_Array")

def _same(array: _Array) -> _Array: ...
def _rebuild(
    array: Any,
    shape: tuple[int, ...],
    strides: tuple[int, ...] | None,
    dtype: np.dtype[Any] | None,
    requires_grad: bool,
) -> Any: ...
