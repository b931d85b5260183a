from typing import final

from anycomm._core.frames import Link

CARRIED_BYTES: int

@final
class Opening:
    def __init__(
        self, plan: object, rank: int, between_hosts: Link, within_host: Link | None
    ) -> None: ...
