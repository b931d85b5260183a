"""Sets a channel up as an MPI communicator. Its calls are compiled."""

import struct
from collections.abc import Callable
from typing import Any

from anycomm.plugin import Backend, BackendUnavailableError, Bootstrap, Buffer, Device
from anycomm_mpi import _as_messages, _library
from anycomm_mpi._baseline import baseline
from anycomm_mpi._calls import Calls
from anycomm_mpi._types import MPI

_MEMBER = struct.Struct("!i?")  # its rank in the world, and whether it gives MPI device memory


class MpiBackend(Calls, Backend):
    _closes_with_work_in_flight = True  # MPI allows it, and `abort` would cut MPI_Finalize short

    def __init__(self, rank: int, size: int, device: Device, bootstrap: Bootstrap) -> None:
        Backend.__init__(self, rank, size, device, bootstrap)
        world = MPI.COMM_WORLD
        self._on_device = device.kind == "cuda" and _library.cuda_aware()
        members = bootstrap.all_gather(_MEMBER.pack(world.rank, self._on_device))
        ranks, on_device = zip(*map(_MEMBER.unpack, members), strict=True)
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
        self.connect(self._comm, device == "cpu", bootstrap.one_host)
        if any(on_device):  # whatever this rank's own arrays are, since all must call alike
            for op in _as_messages.ALGORITHMS:
                setattr(self, op, _as_messages.unless_blocking(self, op))

    def addresses(self, device: Device) -> bool:
        return device == "cpu" or (self._on_device and device == self.device)

    def close(self) -> None:
        if not MPI.Is_finalized():
            self._comm.Free()
            _library.in_doubt &= self.size < MPI.COMM_WORLD.size

    def abort(self) -> None:
        """MPI can't cancel a collective, so the communicator is left as it is."""
        _library.in_doubt = True

    def baseline(
        self, op: str, x: Any, out: Buffer | None, reduction: str, root: int
    ) -> Callable[[], object] | None:
        return baseline(self._comm, op, x, out, reduction, root)
