from collections.abc import Iterable

from anycomm.plugin import Handle

class Steps:
    def __init__(self, generator: Iterable[Handle | None]) -> None: ...
    def done(self) -> bool: ...
