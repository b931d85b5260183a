"""Sets a channel up as an MPI communicator. Its calls are compiled."""

import struct
from collections.abc import Callable
from typing import Any

from anycomm.plugin import Backend, BackendUnavailableError, Bootstrap, Buffer, Device
from anycomm_mpi import _library
from anycomm_mpi._baseline import baseline
from anycomm_mpi._calls import Calls
from anycomm_mpi._types import MPI

_RANK = struct.Struct("!i")


class MpiBackend(Calls, Backend):
    _closes_with_work_in_flight = True  # MPI allows it, and `abort` would cut MPI_Finalize short

    def __init__(self, rank: int, size: int, device: Device, bootstrap: Bootstrap) -> None:
        Backend.__init__(self, rank, size, device, bootstrap)
        world = MPI.COMM_WORLD
        ranks = [_RANK.unpack(data)[0] for data in bootstrap.all_gather(_RANK.pack(world.rank))]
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
        self.connect(self._comm, device == "cpu")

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
