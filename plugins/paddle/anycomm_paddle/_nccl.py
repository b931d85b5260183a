"""The `paddle-nccl` backend.

Work goes through the `_on_calc_stream` calls with the given stream made current. Paddle's other
calls run on a stream of the group's own, and keep a record of every tensor until it is waited for.
"""

from collections.abc import Sequence
from typing import Any

from anycomm.plugin import Bootstrap, Buffer, Device, Handle, Transfer
from anycomm_paddle import _cuda
from anycomm_paddle._backend import OPS, ProcessGroupBackend
from anycomm_paddle._library import core
from anycomm_paddle._tensors import place_of, rows_of, tensor_of

_NO_TIMEOUT_MS = 2**31 - 1  # deadlines are the core's; Paddle only uses this one to trace


class Nccl(ProcessGroupBackend):
    stream_ordered = True
    arrays = "paddle"

    collectives = frozenset(
        {"barrier", "all_gather", "all_to_all", "broadcast", "gather", "scatter"}
        | {"all_reduce", "reduce_scatter", "reduce"}
    )
    dtypes = frozenset(
        {"int8", "uint8", "int32", "int64", "float16", "bfloat16", "float32", "float64"}
    )
    reductions = frozenset(OPS)

    def __init__(self, rank: int, size: int, device: Device, bootstrap: Bootstrap) -> None:
        super().__init__(rank, size, device, bootstrap)
        self._latest: dict[tuple[int, int], _cuda.Event] = {}
        with _cuda.using(device, _cuda.current_stream(device)):
            self._barrier_buffer = core.eager.ops.empty([1], core.DataType.UINT8, place_of(device))
            if size > 1 and not self._group_set.groups:
                with self._group_set.build("all", range(size)) as (store, gid):
                    group = core.ProcessGroupNCCL.create(store, rank, size, gid, _NO_TIMEOUT_MS)
                    # Or the first message would wait for every rank, to connect them all.
                    group.eager_connect()
                self._group_set.groups[None] = group

    def _group(self, pair: tuple[int, int] | None = None) -> Any:
        return self._group_set.groups[None]

    def _call(self, stream: int, method: str, *args: Any) -> Handle:
        with _cuda.using(self.device, stream):
            getattr(self._group(), f"{method}_on_calc_stream")(*args)
            return self._enqueued()

    def _enqueued(self) -> Handle:
        event = _cuda.Event(self.device)  # Paddle's task calls itself complete at once
        self._latest[event.stream] = event
        return event

    def abort(self) -> None:
        _cuda.abandoned.extend(self._latest.values())
        super().abort()

    def _copy(self, dst: Buffer, src: Buffer, stream: int) -> None:
        with _cuda.using(self.device, stream):
            _cuda.copy(dst, src)

    def post(self, sends: Sequence[Transfer], recvs: Sequence[Transfer], stream: int) -> Handle:
        group = self._group()
        with _cuda.using(self.device, stream):
            # Even a lone message is batched: an unbatched one would use another communicator.
            group._start_coalescing()
            try:
                for buffer, peer in sends:
                    group.send_on_calc_stream(tensor_of(buffer), peer)
                for buffer, peer in recvs:
                    group.recv_on_calc_stream(tensor_of(buffer), peer)
            finally:
                group._end_coalescing()
            return self._enqueued()

    def barrier(self, stream: int, block: bool) -> Handle:
        # Paddle's own waits for the whole device, with no deadline.
        return self._call(stream, "all_reduce", self._barrier_buffer, OPS["max"])

    # NCCL has no gather or scatter. Paddle's are these same batches, after a copy of every row.

    def gather(self, x: Buffer, out: Buffer | None, root: int, stream: int, block: bool) -> Handle:
        return self.post([(x, root)], self._by_rank(out), stream)

    def scatter(self, x: Buffer | None, out: Buffer, root: int, stream: int, block: bool) -> Handle:
        return self.post(self._by_rank(x), [(out, root)], stream)

    def _by_rank(self, buffer: Buffer | None) -> list[Transfer]:
        rows = () if buffer is None else rows_of(buffer, self.size)
        return [(row, peer) for peer, row in enumerate(rows)]
