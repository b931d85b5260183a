from enum import IntEnum

from anycomm._control.faults import Fault
from anycomm._core.request import Request

class State(IntEnum):
    OPEN = 0
    BROKEN = 1
    CLOSED = 2

class Health:
    raised: bool
    peers_left: bool
    timeout: float
    @property
    def state(self) -> int: ...
    @property
    def fault(self) -> Fault | None: ...
    @property
    def users(self) -> int: ...
    @property
    def explaining(self) -> int: ...
    @property
    def inside(self) -> Request | None: ...
    def set_fault(self, fault: Fault) -> bool: ...
    def release_unless_used(self) -> None: ...
    def set_closed(self, fault: Fault, inherited: bool = False) -> None: ...
