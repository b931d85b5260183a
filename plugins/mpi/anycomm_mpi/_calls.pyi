from collections.abc import Sequence
from typing import Any

from anycomm.plugin import Backend, Handle, Transfer

# It has every native collective of Backend, and `receive`.
class Calls(Backend):
    def connect(self, comm: Any, host_only: bool, one_host: bool) -> None: ...
    def post(
        self, sends: Sequence[Transfer], recvs: Sequence[Transfer], stream: int
    ) -> Handle | None: ...
