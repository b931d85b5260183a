"""NCCL as a backend, for any framework that brings the library."""

import ctypes
from abc import abstractmethod
from collections.abc import Callable
from typing import Any, Protocol

from anycomm.plugin import Backend, BackendUnavailableError, Bootstrap, Buffer, Device
from anycomm_nccl import _streams
from anycomm_nccl._calls import REDUCTIONS, TYPES, Calls

__all__ = ["REDUCTIONS", "TYPES", "Baseline", "NcclBackend"]


class Baseline(Protocol):
    """A framework's own NCCL communicator, which only benchmarks use."""

    def call(
        self, op: str, x: Any, out: Buffer | None, reduction: str, root: int
    ) -> Callable[[], object] | None:
        """As `Backend.baseline`."""

    def close(self) -> None: ...

    def abort(self) -> None: ...


class NcclBackend(Calls, Backend):
    """One NCCL communicator, called directly. A subclass sets `arrays`.

    The frameworks' own groups won't do. torch's first takes the place of the program's default
    group, for its flight recorder and, up to 2.13, for `split_group`; Paddle's can't be
    interrupted; and both reduce only in place.

    `split` is inherited, and starts from a new id: ncclCommSplit can deadlock while the parent
    has work in flight.
    """

    stream_ordered = True

    def __init__(self, rank: int, size: int, device: Device, bootstrap: Bootstrap) -> None:
        Backend.__init__(self, rank, size, device, bootstrap)
        self._bootstrap = bootstrap
        self._baseline: Baseline | None = None
        self._load_library()
        try:
            _streams.load(ctypes.CDLL("libnccl.so.2"))  # by that name, it is the loaded one
        except (OSError, AttributeError) as error:
            raise BackendUnavailableError(
                f"NCCL can't be loaded ({error}); pip install nvidia-nccl-cu13, or -cu12"
            ) from None
        self._use(_streams.NcclStreams(device.index), size)
        try:
            if size > 1:
                self._connect(bootstrap)
        except BaseException:
            self._supervisor.abort(wait=False)
            raise

    def _connect(self, bootstrap: Bootstrap) -> None:
        unique = bootstrap.all_gather(_streams.unique_id() if self.rank == 0 else b"")[0]
        connecting = self._supervisor.connect(self.rank, self.size, unique)
        # Each gather is a chance to raise, if a rank is lost or the deadline passes.
        while not all(bootstrap.all_gather(b"done" * connecting.wait(0.25))):
            pass

    def _load_library(self) -> None:
        """Have the framework load its libnccl.so.2, if importing it doesn't."""

    @abstractmethod
    def _new_baseline(self, bootstrap: Bootstrap) -> Baseline:
        """Collective."""

    def supports(self, op: str, dtype: str, reduction: str | None, nbytes: int) -> bool:
        return reduction is None or dtype in TYPES

    def baseline(
        self, op: str, x: Any, out: Buffer | None, reduction: str, root: int
    ) -> Callable[[], object] | None:
        if self._baseline is None:
            self._baseline = self._new_baseline(self._bootstrap)
        return self._baseline.call(op, x, out, reduction, root)

    def close(self) -> None:
        if self._baseline is not None:
            self._baseline.close()
        self._supervisor.close()

    def abort(self) -> bool:
        # Ending either waits for the whole device, so neither may wait to start.
        stopped = self._supervisor.abort(wait=self._baseline is None)
        if self._baseline is not None:
            self._baseline.abort()
        return stopped and self._baseline is None
