"""What Gloo and NCCL share: Paddle gives both the same process-group interface."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

from anycomm.plugin import Backend, Bootstrap, Buffer, Device, Handle
from anycomm_paddle import _baseline, _exit, _pool, _sockets
from anycomm_paddle._library import core
from anycomm_paddle._tensors import tensor_of

OPS = {
    "sum": core.ReduceOp.SUM,
    "prod": core.ReduceOp.PRODUCT,
    "min": core.ReduceOp.MIN,
    "max": core.ReduceOp.MAX,
    "avg": core.ReduceOp.AVG,
}
# Paddle can't reduce these. Their sums and products wrap to the same bits as the signed ones'.
_AS_SIGNED = {"uint32": "int32", "uint64": "int64"}


def _operand(buffer: Buffer) -> Any:
    signed = _AS_SIGNED.get(buffer.dtype)
    return tensor_of(buffer.view(signed) if signed else buffer)


class ProcessGroupBackend(Backend):
    collectives: ClassVar[frozenset[str]]
    """The operations that the library has."""
    dtypes: ClassVar[frozenset[str]]
    """The dtypes that the library reduces correctly."""
    reductions: ClassVar[frozenset[str]]

    def __init__(self, rank: int, size: int, device: Device, bootstrap: Bootstrap) -> None:
        super().__init__(rank, size, device, bootstrap)
        _exit.register_handlers_again()
        self._group_set = _pool.acquire(type(self).__name__, rank, device, bootstrap)

    @abstractmethod
    def _group(self, pair: tuple[int, int] | None = None) -> Any:
        """The process group for collectives, or for messages from one rank to another."""

    @abstractmethod
    def _call(self, stream: int, method: str, *args: Any) -> Handle | None:
        """Run a collective of the process group."""

    @abstractmethod
    def _copy(self, dst: Buffer, src: Buffer, stream: int) -> None: ...

    def close(self) -> None:
        self._group_set.release()

    def abort(self) -> None:
        _sockets.shut_down(self._group_set.connections)

    def supports(self, op: str, dtype: str, reduction: str | None, nbytes: int) -> bool:
        if reduction in ("sum", "prod"):
            dtype = _AS_SIGNED.get(dtype, dtype)
        return op in self.collectives and (
            reduction is None or (dtype in self.dtypes and reduction in self.reductions)
        )

    def all_gather(self, x: Buffer, out: Buffer, stream: int, block: bool) -> Handle | None:
        return self._call(stream, "all_gather_into_tensor", tensor_of(out), tensor_of(x))

    def all_to_all(self, x: Buffer, out: Buffer, stream: int, block: bool) -> Handle | None:
        return self._call(stream, "all_to_all_tensor", tensor_of(out), tensor_of(x))

    def broadcast(self, x: Buffer, root: int, stream: int, block: bool) -> Handle | None:
        return self._call(stream, "broadcast", tensor_of(x), root)

    def all_reduce(
        self, x: Buffer, out: Buffer, reduction: str, stream: int, block: bool
    ) -> Handle | None:
        if out.address != x.address:  # Paddle only reduces in place
            self._copy(out, x, stream)
        return self._call(stream, "all_reduce", _operand(out), OPS[reduction])

    def reduce_scatter(
        self, x: Buffer, out: Buffer, reduction: str, stream: int, block: bool
    ) -> Handle | None:
        op = OPS[reduction]
        return self._call(stream, "reduce_scatter_tensor", _operand(out), _operand(x), op)

    def reduce(
        self, x: Buffer, out: Buffer | None, reduction: str, root: int, stream: int, block: bool
    ) -> Handle | None:
        if out is None:
            out = x
        elif out.address != x.address:
            self._copy(out, x, stream)
        return self._call(stream, "reduce", _operand(out), root, OPS[reduction])

    def baseline(
        self, op: str, x: Any, out: Buffer | None, reduction: str, root: int
    ) -> Callable[[], object] | None:
        if self.size == 1:
            return None  # Paddle's calls only warn in a group of one
        calls = _baseline.Calls(self.rank, self.size, self._group, self.blocking)
        if op.endswith("_object"):
            return calls.for_object(op, x, root)
        buffers = [buffer for buffer in (x, out) if buffer is not None]
        reduces = "reduce" in op
        if (
            op not in self.collectives | {"send", "recv", "sendrecv"}
            or (reduces and (x.dtype not in self.dtypes or reduction not in self.reductions))
            or any(not buffer.nbytes for buffer in buffers)
        ):
            return None
        if not reduces:  # Gloo ends the process on some dtypes
            x, out = (None if buffer is None else buffer.view("uint8") for buffer in (x, out))
        return calls.for_arrays(op, x, out, reduction, root)
