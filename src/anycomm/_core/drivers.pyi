from collections.abc import Sequence
from typing import final

from anycomm._core.staging import Memory
from anycomm._core.streams import Streams
from anycomm.plugin import Backend, Buffer, Handle, Transfer
from anycomm.plugin._backend import Stepping

PEERS_AT_ONCE: int

class Driver:
    backend: Backend  # None once it has ended
    streams: Streams | None
    stream_ordered: bool
    addresses_host: bool
    addresses_device: bool
    abort_wakes_callers: bool
    gave_up_buffers: bool
    two_level: object
    def __init__(self, backend: Backend, algorithms: object) -> None: ...
    def end(self, orderly: bool) -> None: ...
    def wake(self) -> None: ...
    def abandon(self) -> None: ...

class WorkerDriver(Driver):
    def __init__(
        self, backend: Backend, algorithms: object, workers: object, on_caller: bool
    ) -> None: ...

class StreamDriver(Driver):
    def __init__(self, backend: Backend, algorithms: object, streams: Streams | None) -> None: ...

@final
class Context:
    rank: int
    size: int
    memory: Memory
    @staticmethod
    def of(driver: Driver, memory: Memory) -> Context: ...
    def among(self, ranks: list[int]) -> Context: ...
    def transfer(self, sends: Sequence[Transfer], recvs: Sequence[Transfer]) -> Handle | None: ...
    def pairwise(
        self, sends: dict[int, list[Buffer]], recvs: dict[int, list[Buffer]]
    ) -> Stepping[None]: ...
    def collective(
        self,
        name: str,
        x: Buffer | None,
        out: Buffer | None,
        reduction: str | None = None,
        root: int = -1,
    ) -> Handle | None: ...
