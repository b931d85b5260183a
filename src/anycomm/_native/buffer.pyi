from collections.abc import Callable
from typing import Any, final

from anycomm._device import Device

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
