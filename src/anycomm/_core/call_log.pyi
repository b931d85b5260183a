from collections.abc import Sequence
from enum import IntEnum
from typing import Protocol, final

from anycomm._outline import Entry

class Lane(IntEnum):
    UNNUMBERED = -2
    COLLECTIVES = -1

class _Contents(Protocol):
    def outline(self) -> list[Entry]: ...

@final
class Call:
    name: str
    sending: bool
    peer: int
    root: int
    signature: int
    group: int
    lane: int
    number: int
    refusal: str | None
    contents: _Contents | None
    def describe(self, members: Sequence[int]) -> str: ...

@final
class CallLog:
    id: int
    collectives: int
    def __init__(self, id: int, rank: int, size: int) -> None: ...
    def message_counts(self) -> list[tuple[int, int, int]]: ...

def recent(most: int = ...) -> list[Call]: ...
def by_lane(calls: list[Call]) -> dict[int, list[Call]]: ...
def signatures(calls: list[Call]) -> bytearray: ...
