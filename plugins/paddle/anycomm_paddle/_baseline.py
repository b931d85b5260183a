"""The calls of `paddle.distributed` that the benchmark compares anycomm with."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from anycomm.plugin import Buffer
from anycomm_paddle._library import paddle
from anycomm_paddle._tensors import rows_of, tensor_of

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
            ranks = pair or range(size)
            names = [self._names[n] for n in ranks]
            return dist.communication.group.Group(ranks.index(rank), -1, names, group(pair))

        self._group = wrapped

    def call(self, op: str, x: Any, out: Buffer | None, reduction: str, root: int) -> Call | None:
        """As `Backend.baseline`, for an operation and a reduction that the library has."""
        if op.endswith("_object"):
            return self._for_object(op, x, root)
        if any(buffer is not None and not buffer.nbytes for buffer in (x, out)):
            return None
        if "reduce" not in op:  # Gloo ends the process on some dtypes
            x, out = (None if buffer is None else buffer.view("uint8") for buffer in (x, out))
        return self._for_arrays(op, x, out, reduction, root)

    def _for_object(self, op: str, obj: Any, root: int) -> Call | None:
        # Paddle has no gather_object, and its scatter_object_list needs the default group.
        group, me, name = self._group, self._rank, self._names[root]
        calls: dict[str, Call] = {
            "all_gather_object": lambda: dist.all_gather_object([], obj, group()),
            "broadcast_object": lambda: dist.broadcast_object_list([obj], name, group()),
        }
        if self._gloo:  # on NCCL these are unbatched, and would need communicators of their own
            calls["send_object"] = lambda: dist.send_object_list([obj], name, group((me, root)))
            calls["recv_object"] = lambda: dist.recv_object_list([None], name, group((root, me)))
        return calls.get(op)

    def _for_arrays(
        self, op: str, x: Buffer | None, out: Buffer | None, reduction: str, root: int
    ) -> Call:
        if op in ("send", "recv", "sendrecv"):
            call = partial(self._messages(op, _tensor(x), _tensor(out), root))
        else:
            call = self._collective(op, x, out, reduction, root)
        vars(call)["buffers"] = x, out  # the tensors don't own their memory
        return call

    def _messages(self, op: str, x: Any, out: Any, peer: int) -> Call:
        group, me, names = self._group, self._rank, self._names
        dst, src = (
            ((me + 1) % self._size, (me - 1) % self._size) if op == "sendrecv" else [peer] * 2
        )
        into = x if out is None else out
        send = (dist.send if self._gloo else dist.isend), x, names[dst], (me, dst)
        recv = (dist.recv if self._gloo else dist.irecv), into, names[src], (src, me)
        # Gloo's calls all block, so neighbours make them in opposite orders.
        steps = {"send": [send], "recv": [recv]}.get(op, [recv, send] if me % 2 else [send, recv])

        def in_turn() -> None:
            for function, tensor, name, pair in steps:
                function(tensor, name, group(pair))

        def batched() -> None:
            batch = [dist.P2POp(*step[:3], group()) for step in steps]
            for task in dist.batch_isend_irecv(batch):
                task.wait()

        return in_turn if self._gloo else batched

    def _collective(
        self, op: str, x: Buffer | None, out: Buffer | None, reduction: str, root: int
    ) -> partial[object]:
        group, name, stream = self._group(), self._names[root], dist.stream
        if op == "barrier":
            return partial(dist.barrier, group)
        source, result = _tensor(x), _tensor(out)

        def rows(buffer: Buffer | None) -> list[Any] | None:
            return None if buffer is None else [tensor_of(r) for r in rows_of(buffer, self._size)]

        if op == "gather":
            function, *args = stream.gather, source, rows(out), name
        elif op == "scatter":
            function, *args = stream.scatter, result, rows(x), name
        else:
            if op == "reduce" and self._gloo and result is None:  # or it would overwrite x
                result = paddle.empty_like(source)
            how = getattr(dist.ReduceOp, reduction.upper())
            function, *args = {
                "all_gather": (stream.all_gather, result, source),
                "all_to_all": (stream.alltoall, result, source),
                "broadcast": (stream.broadcast, source, name),
                "all_reduce": (partial(_reduce, stream.all_reduce), source, result, how),
                "reduce": (partial(_reduce, stream.reduce), source, result, name, how),
                "reduce_scatter": (stream.reduce_scatter, result, source, how),
            }[op]
        return partial(function, *args, group=group, sync_op=True, use_calc_stream=not self._gloo)


def _reduce(in_place: Callable[..., object], x: Any, out: Any, *args: Any, **options: Any) -> None:
    """Paddle only reduces in place, so its user copies to `out` first."""
    if out is not None and out is not x:
        out.copy_(x, False)
    in_place(x if out is None else out, *args, **options)


def _tensor(buffer: Buffer | None) -> Any:
    return None if buffer is None else tensor_of(buffer)
