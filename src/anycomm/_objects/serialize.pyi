from typing import TypeVar

_Array = TypeVar("_Array")

def _same(array: _Array) -> _Array: ...
