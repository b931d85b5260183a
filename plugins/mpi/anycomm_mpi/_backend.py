"""Each call, as MPI's."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from anycomm.plugin import (
    Backend,
    BackendUnavailableError,
    Bootstrap,
    Buffer,
    Device,
    Handle,
    Transfer,
)
from anycomm_mpi import _library
from anycomm_mpi._baseline import baseline
from anycomm_mpi._types import MPI, OPS, TYPES, is_right

MESSAGE_BYTES = 1 << 30  # Open MPI 5 refuses counts over 2**31
REDUCTION_BYTES = 16 << 20  # a reduction takes scratch memory as large as its buffer

_IN_PLACE = MPI.IN_PLACE


class _Requests:
    __slots__ = ("done",)

    def __init__(self, done: Callable[[], bool]) -> None:
        self.done = done


class _InTurn:
    """Starts each request when the one before has finished."""

    def __init__(self, requests: Iterator[Any]) -> None:
        self._requests, self._request = requests, next(requests)

    def done(self) -> bool:
        while self._request is not None and self._request.Test():
            self._request = next(self._requests, None)
        return self._request is None


def _pieces(data: Buffer, nbytes: int) -> list[Buffer]:
    return [data[start : start + nbytes] for start in range(0, data.nbytes, nbytes)]


def _bytes(data: Buffer | None) -> Any:
    """By address, since device memory has no buffer protocol."""
    return data and MPI.buffer.fromaddress(data.address, data.nbytes)


class MpiBackend(Backend):
    def __init__(self, rank: int, size: int, device: Device, bootstrap: Bootstrap) -> None:
        super().__init__(rank, size, device, bootstrap)
        world = MPI.COMM_WORLD
        ranks = [int(text) for text in bootstrap.all_gather(b"%d" % world.rank)]
        if len(set(ranks)) < size:
            raise BackendUnavailableError(
                f"backend 'mpi' is unavailable: the job has {size} ranks, but MPI sees a world of "
                f"{world.size}; use the mpirun or mpiexec that came with {MPI.get_vendor()[0]}"
            )
        everyone = world.Get_group()
        group = everyone.Incl(ranks)
        self._comm = world.Create_group(group)
        group.Free()
        everyone.Free()
        self._comm.Set_errhandler(MPI.ERRORS_RETURN)
        self._on_device = device.kind == "cuda" and _library.cuda_aware()

    def addresses(self, device: Device) -> bool:
        return device == "cpu" or (self._on_device and device == self.device)

    def close(self) -> None:
        if not MPI.Is_finalized():
            self._comm.Free()
            _library.in_doubt &= self.size < MPI.COMM_WORLD.size

    def abort(self) -> None:
        """MPI can't cancel a collective, so the communicator is left as it is."""
        _library.in_doubt = True

    def post(
        self, sends: Sequence[Transfer], recvs: Sequence[Transfer], stream: int
    ) -> Handle | None:
        comm = self._comm
        if len(sends) + len(recvs) == 1 and not self._on_device:
            data, peer = (sends or recvs)[0]
            if data.nbytes <= MESSAGE_BYTES:
                done = (comm.Isend(data, peer, 0) if sends else comm.Irecv(data, peer, 0)).Test
                return None if done() else _Requests(done)
        requests = [
            start(_bytes(piece), peer, 0)
            for start, transfers in ((comm.Irecv, recvs), (comm.Isend, sends))
            for data, peer in transfers
            for piece in _pieces(data, MESSAGE_BYTES)
        ]
        return _Requests(partial(MPI.Request.Testall, requests))

    def supports(self, op: str, dtype: str, reduction: str | None, nbytes: int) -> bool:
        if reduction is None:
            return nbytes <= MESSAGE_BYTES
        # CUDA-aware libraries can't be relied on to reduce device memory without blocking.
        fits = op != "reduce_scatter" or nbytes <= REDUCTION_BYTES
        return fits and self.device == "cpu" and is_right(dtype, reduction)

    # The blocking forms are up to three times faster, and don't match the others.

    def _call(self, name: str, block: bool, *arguments: Any) -> Handle | None:
        if block:
            getattr(self._comm, name)(*arguments)
            return None
        return _Requests(getattr(self._comm, f"I{name.lower()}")(*arguments).Test)

    def barrier(self, stream: int, block: bool) -> Handle | None:
        return self._call("Barrier", block)

    def all_gather(self, x: Buffer, out: Buffer, stream: int, block: bool) -> Handle | None:
        in_place = x.address == out.address + self.rank * x.nbytes
        if block and not self._on_device:
            self._comm.Allgather(_IN_PLACE if in_place else x, out)
            return None
        return self._call("Allgather", block, _IN_PLACE if in_place else _bytes(x), _bytes(out))

    def all_to_all(self, x: Buffer, out: Buffer, stream: int, block: bool) -> Handle | None:
        return self._call("Alltoall", block, _bytes(x), _bytes(out))

    def broadcast(self, x: Buffer, root: int, stream: int, block: bool) -> Handle | None:
        return self._call("Bcast", block, _bytes(x) if self._on_device else x, root)

    def gather(
        self, x: Buffer, out: Buffer | None, root: int, stream: int, block: bool
    ) -> Handle | None:
        return self._call("Gather", block, _bytes(x), _bytes(out), root)

    def scatter(
        self, x: Buffer | None, out: Buffer, root: int, stream: int, block: bool
    ) -> Handle | None:
        return self._call("Scatter", block, _bytes(x), _bytes(out), root)

    def _reduce(
        self, name: str, x: Buffer, out: Buffer | None, block: bool, *arguments: Any
    ) -> Handle | None:
        kind, in_place = TYPES[x.dtype], out is not None and out.address == x.address
        method = getattr(self._comm, name if block else f"I{name.lower()}")
        calls = (
            method(
                _IN_PLACE if in_place else (x[start : start + REDUCTION_BYTES], kind),
                out and (out[start : start + REDUCTION_BYTES], kind),
                *arguments,
            )
            for start in range(0, x.nbytes, REDUCTION_BYTES)
        )
        if not block:
            return _InTurn(calls)
        for _ in calls:
            pass
        return None

    def all_reduce(
        self, x: Buffer, out: Buffer, reduction: str, stream: int, block: bool
    ) -> Handle | None:
        if not block or x.nbytes > REDUCTION_BYTES:
            return self._reduce("Allreduce", x, out, block, OPS[reduction])
        kind = TYPES[x.dtype]
        source = _IN_PLACE if x.address == out.address else (x, kind)
        self._comm.Allreduce(source, (out, kind), OPS[reduction])
        return None

    def reduce(
        self, x: Buffer, out: Buffer | None, reduction: str, root: int, stream: int, block: bool
    ) -> Handle | None:
        if out is not None and out.address == x.address and root != 0:
            # MPICH reads the in-place marker as an address at any other root.
            return _InTurn(self._reduce_copies(out, OPS[reduction], root, block))
        return self._reduce("Reduce", x, out, block, OPS[reduction], root)

    def _reduce_copies(self, out: Buffer, op: Any, root: int, block: bool) -> Iterator[Any]:
        kind, method = TYPES[out.dtype], self._comm.Reduce if block else self._comm.Ireduce
        for piece in _pieces(out, REDUCTION_BYTES):
            source = bytes(piece)
            yield method((source, kind), (piece, kind), op, root) or MPI.Request()

    def reduce_scatter(
        self, x: Buffer, out: Buffer, reduction: str, stream: int, block: bool
    ) -> Handle | None:
        # MPI's in-place form puts the result in the first row, and all ranks must use it.
        source = bytes(x) if 0 <= out.address - x.address < x.nbytes else x
        kind = TYPES[x.dtype]
        return self._call(
            "Reduce_scatter_block", block, (source, kind), (out, kind), OPS[reduction]
        )

    def baseline(
        self, op: str, x: Any, out: Buffer | None, reduction: str, root: int
    ) -> Callable[[], object] | None:
        return baseline(self._comm, op, x, out, reduction, root)
