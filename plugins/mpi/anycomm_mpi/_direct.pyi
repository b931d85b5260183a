from typing import Any

from anycomm.plugin import Buffer

FOUND: bool
"""Whether the library exports the functions. If not, `connect` must not be called."""

class Direct:
    """Also has `post`, `broadcast`, `all_gather` and `all_reduce` of Backend."""

    def connect(self, comm: Any) -> None: ...
    def receive_now(self, buffer: Buffer, peer: int) -> None: ...
