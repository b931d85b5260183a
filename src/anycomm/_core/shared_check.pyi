import mmap
from typing import final

from anycomm._core.arrivals import Arrivals
from anycomm._core.checker import Checker

@final
class SharedChecker(Checker):
    @staticmethod
    def nbytes(size: int) -> int: ...
    def __init__(self, memory: mmap.mmap, rank: int, size: int, holds_sends: bool) -> None: ...

@final
class OfferedArrivals(Arrivals):
    def __init__(self, checker: SharedChecker) -> None: ...
