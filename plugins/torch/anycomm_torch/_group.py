"""The Backend interface on a c10d process group."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

from anycomm.plugin import Backend, Bootstrap, Buffer, Device, Handle, Transfer
from anycomm_torch._arrays import SIGNED, tensor_of
from anycomm_torch._baseline import REDUCIBLE, array_call, as_process_group, object_call
from anycomm_torch._options import options
from anycomm_torch._store import BootstrapStore

NO_TIMEOUT = timedelta(days=3650)
"""The library's timeout. The core owns the deadlines."""

Parts = Sequence[tuple[Any, int]]
"""Tensors, each with its peer."""


def copied(dst: Buffer, src: Buffer, dtype: str = "uint8") -> Any:
    """`dst` as a tensor that holds what `src` does."""
    tensor = tensor_of(dst, dtype)
    if dst.address != src.address:
        tensor.copy_(tensor_of(src, dtype))
    return tensor


def reduction_dtype(dtype: str) -> str:
    return SIGNED.get(dtype, dtype)


class GroupBackend(Backend):
    """Each operation gives `_run` a function that starts the library's work, to wait for."""

    arrays = "torch"
    _supported_ops = frozenset(
        ("barrier", "broadcast", "all_gather", "all_to_all", "gather", "scatter", "all_reduce")
    )
    _kind: str

    def __init__(self, rank: int, size: int, device: Device, bootstrap: Bootstrap) -> None:
        super().__init__(rank, size, device, bootstrap)
        # Each rank starts with its neighbour, so that no rank is everyone's first peer.
        self._peers = [(rank + step) % size for step in range(1, size)]
        self._group: Any = None
        if size > 1:
            self._store = BootstrapStore(bootstrap)
            with self._store.connecting():
                self._group = self._connect(self._store, bootstrap)

    @abstractmethod
    def _connect(self, store: BootstrapStore, bootstrap: Bootstrap) -> Any:
        """The library's group, connected to every rank."""

    @abstractmethod
    def _run(self, stream: int, start: Callable[..., Sequence[Any]], *args: Any) -> Handle | None:
        """Call `start(*args)`, which gives the library's works, and wait for each."""

    def _transfer(self, sends: Parts, recvs: Parts, tag: int = 1) -> Sequence[Any]:
        group = self._group
        # Receives first: Gloo holds a message back until its receive has been announced.
        works = [group.recv([tensor], peer, tag) for tensor, peer in recvs]
        return works + [group.send([tensor], peer, tag) for tensor, peer in sends]

    def _rows(self, buffer: Buffer) -> Parts:
        return [(tensor_of(self._row(buffer, peer)), peer) for peer in self._peers]

    def _row(self, buffer: Buffer, rank: int) -> Buffer:
        step = buffer.nbytes // self.size
        return buffer[rank * step : (rank + 1) * step]

    def post(
        self, sends: Sequence[Transfer], recvs: Sequence[Transfer], stream: int
    ) -> Handle | None:
        outgoing = [(tensor_of(buffer), peer) for buffer, peer in sends]
        incoming = [(tensor_of(buffer), peer) for buffer, peer in recvs]
        return self._run(stream, self._transfer, outgoing, incoming, 0)

    def supports(self, op: str, dtype: str, reduction: str | None, nbytes: int) -> bool:
        if reduction in ("sum", "prod"):
            dtype = reduction_dtype(dtype)
        return op in self._supported_ops and (reduction is None or dtype in REDUCIBLE)

    # These three are batches of transfers, straight into `out`. Gloo's own copy the data more often
    # and hand each call to another thread.

    def _transfer_and_copy(
        self, sends: Parts, recvs: Parts, dst: Buffer, src: Buffer
    ) -> Sequence[Any]:
        """Start the transfers, and copy this rank's own part while they are in flight."""
        works = self._transfer(sends, recvs)
        if dst.address != src.address:
            self._copy(dst, src)
        return works

    def _copy(self, dst: Buffer, src: Buffer) -> None:
        copied(dst, src)

    def all_to_all(self, x: Buffer, out: Buffer, stream: int, block: bool) -> Handle | None:
        own = self._row(out, self.rank), self._row(x, self.rank)
        return self._run(stream, self._transfer_and_copy, self._rows(x), self._rows(out), *own)

    def gather(
        self, x: Buffer, out: Buffer | None, root: int, stream: int, block: bool
    ) -> Handle | None:
        if out is None:
            return self._run(stream, self._transfer, [(tensor_of(x), root)], ())
        return self._run(
            stream, self._transfer_and_copy, (), self._rows(out), self._row(out, root), x
        )

    def scatter(
        self, x: Buffer | None, out: Buffer, root: int, stream: int, block: bool
    ) -> Handle | None:
        if x is None:
            return self._run(stream, self._transfer, (), [(tensor_of(out), root)])
        return self._run(
            stream, self._transfer_and_copy, self._rows(x), (), out, self._row(x, root)
        )

    def broadcast(self, x: Buffer, root: int, stream: int, block: bool) -> Handle | None:
        how = options("Broadcast", None, root)
        return self._run(stream, lambda: [self._group.broadcast([tensor_of(x)], how)])

    def all_reduce(
        self, x: Buffer, out: Buffer, reduction: str, stream: int, block: bool
    ) -> Handle | None:
        how, dtype = options("Allreduce", reduction), reduction_dtype(x.dtype)
        return self._run(stream, lambda: [self._group.allreduce([copied(out, x, dtype)], how)])

    def baseline(
        self, op: str, x: Any, out: Buffer | None, reduction: str, root: int
    ) -> Callable[[], object] | None:
        if self._group is None:
            return None
        group = as_process_group(self._group, self._kind, self.device)
        if op.endswith("_object"):
            return object_call(group, op, x, root)
        return array_call(group, op, x, out, reduction, root)
