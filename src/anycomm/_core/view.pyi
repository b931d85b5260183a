from collections.abc import Callable
from typing import Any, final

from anycomm._core.buffer import Buffer
from anycomm._device import Device
from anycomm.plugin._arrays import ArrayAdapter

@final
class ArrayKind:
    name: str
    adapter: ArrayAdapter
    memory: str | None
    is_container: bool
    def __init__(
        self,
        array_type: type,
        name: str,
        adapter: ArrayAdapter,
        memories: tuple[str, ...],
        *,
        export: Callable[[Any], Any] | None = None,
        written: Callable[[Any], None] | None = None,
        as_strided: Callable[[Any, tuple[int, ...], tuple[int, ...]], Any] | None = None,
        freeze: Callable[[list[Any], list[Any]], list[Any]] | None = None,
        unclaimed: bool = False,
        is_container: bool = False,
    ) -> None: ...

@final
class View:
    array: Any
    given: Any
    value: Any
    stands_in: bool
    kind: ArrayKind
    dtype: str
    shape: tuple[int, ...]
    nbytes: int
    device: Device
    buffer: Buffer
    contiguous: bool
    readonly: bool

def classify_with(function: Callable[[type], ArrayKind]) -> None: ...
def kind_of(array: object) -> ArrayKind: ...
def view_of(array: object) -> View: ...
def new_array(
    adapter: ArrayAdapter, shape: tuple[int, ...], dtype: str, device: Device
) -> View: ...
def pack(flat: Buffer, view: View) -> int: ...
def unpack(view: View, flat: Buffer) -> int: ...
