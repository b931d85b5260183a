from collections.abc import Sequence

from anycomm.plugin import Backend, Handle, Transfer
from anycomm_nccl._streams import NcclStreams

TYPES: dict[str, int]
REDUCTIONS: dict[str, int]

# It has every native collective of Backend.
class Calls(Backend):
    @property
    def _supervisor(self) -> NcclStreams: ...
    def _use(self, streams: NcclStreams, size: int) -> None: ...
    def post(
        self, sends: Sequence[Transfer], recvs: Sequence[Transfer], stream: int
    ) -> Handle | None: ...
