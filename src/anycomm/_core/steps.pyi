from collections.abc import Iterable
from typing import final

from anycomm.plugin import Handle

@final
class Steps:
    def __init__(self, generator: Iterable[Handle | None]) -> None: ...
    def done(self) -> bool: ...
