from collections.abc import Callable
from typing import Any, final

from anycomm._device import Device
from anycomm.plugin._arrays import ArrayAdapter

@final
class Buffer:
    """Flat, contiguous memory that keeps its owner alive.

    Host memory has the buffer protocol, as writable bytes. Any memory has DLPack, as a 1-d array
    of `dtype`, with no stream ordering of its own. `buffer[a:b]` slices by bytes.
    """

    def __init__(
        self,
        address: int,
        nbytes: int,
        *,
        owner: object,
        dtype: str = "uint8",
        device: str = "cpu",
    ) -> None: ...
    @property
    def address(self) -> int: ...
    @property
    def nbytes(self) -> int: ...
    @property
    def count(self) -> int: ...
    @property
    def dtype(self) -> str: ...
    @property
    def device(self) -> Device: ...
    def view(self, dtype: str) -> Buffer: ...
    def __getitem__(self, bytes: slice, /) -> Buffer: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...
    def __dlpack__(self, **options: Any) -> Any: ...
    def __dlpack_device__(self) -> tuple[int, int]: ...

@final
class Kind:
    name: str
    adapter: ArrayAdapter
    memory: str | None
    def __init__(
        self,
        array_type: type,
        name: str,
        adapter: ArrayAdapter,
        memory: str | None,
        export: Callable[[Any], Any] | None,
        written: Callable[[Any], None] | None,
    ) -> None: ...

@final
class View:
    array: Any
    kind: Kind
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None
    device: Device
    buffer: Buffer
    contiguous: bool
    readonly: bool

def wrap(data: bytes | bytearray | memoryview) -> Buffer: ...
def allocate(nbytes: int) -> Buffer: ...
def copy(dst: Buffer, src: Buffer) -> None: ...
def prefer_huge_pages(fresh: Buffer) -> None: ...
def classify_with(function: Callable[[type], Kind]) -> None: ...
def kind(array: object) -> Kind: ...
def view(array: object) -> View | None: ...
