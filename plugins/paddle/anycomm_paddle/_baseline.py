"""The calls of `paddle.distributed` that the benchmark compares anycomm with."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from anycomm.plugin import Buffer
from anycomm_paddle._library import paddle
from anycomm_paddle._tensors import tensor_of

dist = paddle.distributed
Call = Callable[[], object]


class Calls:
    def __init__(
        self, rank: int, size: int, group: Callable[[tuple[int, int] | None], Any], gloo: bool
    ) -> None:
        self._rank, self._size, self._gloo = rank, size, gloo
        # Paddle's calls take ranks of its own world, and compare them with its own rank in it.
        self._names = [(dist.get_rank() + n - rank) % 2**31 for n in range(size)]

        @cache  # built at the first call, when both ends of a pair are sure to want it
        def wrapped(pair: tuple[int, int] | None = None) -> Any:
            ranks = pair if pair and gloo else range(size)
            names = [self._names[n] for n in ranks]
            return dist.communication.group.Group(ranks.index(rank), -1, names, group(pair))

        self._group = wrapped

    def for_object(self, op: str, obj: Any, root: int) -> Call | None:
        # Paddle has no gather_object, and its scatter_object_list needs the default group.
        group, me, name = self._group, self._rank, self._names[root]
        calls: dict[str, Call] = {
            "all_gather_object": lambda: dist.all_gather_object([], obj, group()),
            "broadcast_object": lambda: dist.broadcast_object_list([obj], name, group()),
            "send_object": lambda: dist.send_object_list([obj], name, group((me, root))),
            "recv_object": lambda: dist.recv_object_list([None], name, group((root, me))),
        }
        return calls.get(op)

    def for_arrays(
        self, op: str, x: Buffer | None, out: Buffer | None, reduction: Any, root: int
    ) -> Call:
        a, b = (None if buffer is None else tensor_of(buffer) for buffer in (x, out))
        call = self._message(op, a, b, root) or self._collective(op, a, b, reduction, root)
        held = partial(call)
        held.buffers = x, out  # type: ignore[attr-defined]  # the tensors don't own their memory
        return held

    def _message(self, op: str, x: Any, out: Any, peer: int) -> Call | None:
        group, me, names = self._group, self._rank, self._names
        to, source = (peer, peer) if op != "sendrecv" else (me + 1, me - 1)
        to, source = to % self._size, source % self._size
        into = x if out is None else out

        def send() -> object:
            return dist.send(x, names[to], group((me, to)))

        def recv() -> object:
            return dist.recv(into, names[source], group((source, me)))

        def batch() -> None:
            sending = dist.P2POp(dist.isend, x, names[to], group())
            receiving = dist.P2POp(dist.irecv, out, names[source], group())
            for task in dist.batch_isend_irecv([sending, receiving]):
                task.wait()

        first, second = (recv, send) if me % 2 else (send, recv)  # Gloo's calls all block
        shift: Call = (lambda: (first(), second())) if self._gloo else batch
        return {"send": send, "recv": recv, "sendrecv": shift}.get(op)

    def _collective(self, op: str, x: Any, out: Any, reduction: Any, root: int) -> Call:
        group, name, stream = self._group(), self._names[root], dist.stream
        mode = {"group": group, "sync_op": True, "use_calc_stream": not self._gloo}
        if op == "barrier":
            return partial(dist.barrier, group)
        if op == "gather":
            rows = [] if out is None else list(out.reshape([self._size, -1]))
            return partial(stream.gather, x, rows, name, **mode)
        if op == "scatter":
            rows = [out] * self._size if x is None else list(x.reshape([self._size, -1]))
            return partial(stream.scatter, out, rows, name, **mode)
        # Paddle's reductions have no out-of-place form.
        function, *args = {
            "all_gather": (stream.all_gather, out, x),
            "all_to_all": (stream.alltoall, out, x),
            "broadcast": (stream.broadcast, x, name),
            "all_reduce": (stream.all_reduce, x, reduction),
            "reduce": (stream.reduce, x, name, reduction),
            "reduce_scatter": (stream.reduce_scatter, out, x, reduction),
        }[op]
        return partial(function, *args, **mode)
