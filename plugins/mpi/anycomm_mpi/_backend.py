"""Each call, as MPI's."""

import struct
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
from anycomm_mpi._direct import FOUND, Direct
from anycomm_mpi._types import MESSAGE_BYTES, MPI, OPS, REDUCTION_BYTES, TYPES, is_right

IN_PLACE_GATHER_BYTES = 64 << 20
IN_PLACE_REDUCTION_BYTES = 4 << 20

_CARD = struct.Struct("!i?")  # a rank in COMM_WORLD, and whether it can use Direct
_IN_PLACE = MPI.IN_PLACE
_abandoned: list[bytes] = []  # MPI may yet read these


class _Requests:
    __slots__ = ("done",)

    def __init__(self, done: Callable[[], bool]) -> None:
        self.done = done


def _in_turn(requests: Iterator[Any]) -> Handle | None:
    """Starts each call when the one before has finished. Blocking calls give None."""
    request = None

    def done() -> bool:
        nonlocal request
        if request is not None and not request.Test():
            return False
        request = next((started for started in requests if started is not None), None)
        return request is None

    return None if done() else _Requests(done)


def _pieces(data: Buffer, nbytes: int) -> list[Buffer]:
    return [data[start : start + nbytes] for start in range(0, data.nbytes, nbytes)]


def _bytes(data: Buffer | None) -> Any:
    """By address, since device memory has no buffer protocol."""
    return data and MPI.buffer.fromaddress(data.address, data.nbytes)


class _Calls(Backend):
    """Every call, through mpi4py."""

    def __init__(self, rank: int, size: int, device: Device, bootstrap: Bootstrap) -> None:
        super().__init__(rank, size, device, bootstrap)
        world = MPI.COMM_WORLD
        self._host_only = device == "cpu"
        card = _CARD.pack(world.rank, FOUND and self._host_only)
        ranks, able = zip(*map(_CARD.unpack, bootstrap.all_gather(card)), strict=True)
        # Direct takes other steps in a large collective, so all ranks must choose alike.
        self._all_direct = all(able)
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
        self._copied = b""

    def addresses(self, device: Device) -> bool:
        return device == "cpu" or (self._on_device and device == self.device)

    def close(self) -> None:
        if not MPI.Is_finalized():
            self._comm.Free()
            _library.in_doubt &= self.size < MPI.COMM_WORLD.size

    def abort(self) -> None:
        """MPI can't cancel a collective, so the communicator is left as it is."""
        _library.in_doubt = True
        _abandoned.append(self._copied)

    def post(
        self, sends: Sequence[Transfer], recvs: Sequence[Transfer], stream: int
    ) -> Handle | None:
        comm = self._comm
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

    def _copy(self, x: Buffer) -> bytes:
        """mpi4py doesn't keep a nonblocking collective's buffers alive, so this does."""
        self._copied = bytes(x)
        return self._copied

    def barrier(self, stream: int, block: bool) -> Handle | None:
        return self._call("Barrier", block)

    # All ranks or none must work in place, and a rank can't know what the others do. So the size
    # decides: small calls never do, and copy an input that overlaps; large ones always do.

    def all_gather(self, x: Buffer, out: Buffer, stream: int, block: bool) -> Handle | None:
        if out.nbytes < IN_PLACE_GATHER_BYTES and self._host_only:
            source = self._copy(x) if 0 <= x.address - out.address < out.nbytes else x
            return self._call("Allgather", block, source, out)
        own = out[self.rank * x.nbytes :][: x.nbytes]
        if x.address != own.address:  # MPI copies device memory too
            self._comm.Sendrecv(_bytes(x), self.rank, 0, _bytes(own), self.rank, 0)
        return self._call("Allgather", block, _IN_PLACE, _bytes(out))

    def all_reduce(
        self, x: Buffer, out: Buffer, reduction: str, stream: int, block: bool
    ) -> Handle | None:
        kind, op = TYPES[x.dtype], OPS[reduction]
        if x.nbytes < IN_PLACE_REDUCTION_BYTES:
            source = self._copy(x) if x.address == out.address else x
            return self._call("Allreduce", block, (source, kind), (out, kind), op)
        if x.address != out.address:
            memoryview(out)[:] = x
        method = self._comm.Allreduce if block else self._comm.Iallreduce
        parts = _pieces(out, REDUCTION_BYTES)
        return _in_turn(method(_IN_PLACE, (part, kind), op) for part in parts)

    def reduce(
        self, x: Buffer, out: Buffer | None, reduction: str, root: int, stream: int, block: bool
    ) -> Handle | None:
        kind, method = TYPES[x.dtype], self._comm.Reduce if block else self._comm.Ireduce

        def piece(start: int) -> Any:
            source = x[start : start + REDUCTION_BYTES]
            target = out and out[start : start + REDUCTION_BYTES]
            # MPICH reads the in-place marker as an address at any root but 0.
            given = self._copy(source) if out and out.address == x.address else source
            return method((given, kind), target and (target, kind), OPS[reduction], root)

        return _in_turn(map(piece, range(0, x.nbytes, REDUCTION_BYTES)))

    def all_to_all(self, x: Buffer, out: Buffer, stream: int, block: bool) -> Handle | None:
        return self._call("Alltoall", block, _bytes(x), _bytes(out))

    def broadcast(self, x: Buffer, root: int, stream: int, block: bool) -> Handle | None:
        return self._call("Bcast", block, _bytes(x), root)

    def gather(
        self, x: Buffer, out: Buffer | None, root: int, stream: int, block: bool
    ) -> Handle | None:
        return self._call("Gather", block, _bytes(x), _bytes(out), root)

    def scatter(
        self, x: Buffer | None, out: Buffer, root: int, stream: int, block: bool
    ) -> Handle | None:
        return self._call("Scatter", block, _bytes(x), _bytes(out), root)

    def reduce_scatter(
        self, x: Buffer, out: Buffer, reduction: str, stream: int, block: bool
    ) -> Handle | None:
        # MPI's in-place form puts the result in the first row, and all ranks must use it.
        source = self._copy(x) if 0 <= out.address - x.address < x.nbytes else x
        kind = TYPES[x.dtype]
        return self._call(
            "Reduce_scatter_block", block, (source, kind), (out, kind), OPS[reduction]
        )

    def baseline(
        self, op: str, x: Any, out: Buffer | None, reduction: str, root: int
    ) -> Callable[[], object] | None:
        return baseline(self._comm, op, x, out, reduction, root)


class MpiBackend(Direct, _Calls):
    def __init__(self, rank: int, size: int, device: Device, bootstrap: Bootstrap) -> None:
        _Calls.__init__(self, rank, size, device, bootstrap)
        if self._all_direct:
            self.connect(self._comm)
            self.receive = self.receive_now
