from collections.abc import Iterable
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

class Plan:
    name: str
    x: Any
    out: Any
    root: int | None
    reduction: str | None
    label: str | None
    steps: list[Any]
    copies: list[Any]
    def __init__(
        self, name: str, x: Any, out: Any, copies: list[Any], root: int | None = None
    ) -> None: ...

def numpy_dtype(name: str) -> np.dtype[Any]: ...
def source(tensor: Any) -> NDArray[Any]: ...
def target(tensor: Any, copies: list[Any], is_read: bool = False) -> NDArray[Any]: ...
def copy_back(copies: list[Any]) -> None: ...
def apart(x: NDArray[Any], out: NDArray[Any], rank: int = -1) -> NDArray[Any]: ...
def may_skip_dispatcher(arguments: Iterable[object]) -> bool: ...
def is_called_from(module: ModuleType) -> bool: ...
