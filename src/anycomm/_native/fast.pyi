from anycomm._control.faults import Fault
from anycomm._native.recorder import Board, Call, Recorder
from anycomm.plugin import Backend, Buffer, Handle

SLOT_BYTES: int
ROOM_BYTES: int

def slot_of(body: bytes | bytearray, pickle_bytes: int, entries_bytes: int) -> bytes: ...
def lengths_in(slot: Buffer) -> tuple[int, int, int] | None: ...
def pause(waited: float, nbytes: int) -> None: ...

class Line(Recorder):
    board: Board | None
    fault: Fault | None
    path: str
    current: Call | None
    limit: float | None
    started: float
    inside: bool
    exposed: bool
    pending: int
    quick: bool
    rendezvous: bool
    def connect(self, messages: Backend | None, collectives: Backend | None) -> None: ...
    def enter(self, call: Call, timeout: float | None) -> int: ...
    def finish(self, handle: Handle | None, nbytes: int) -> int: ...

class Fast:
    def __init__(self, group: Line) -> None: ...
