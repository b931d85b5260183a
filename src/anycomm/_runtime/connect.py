"""`connect`, and the checks of its arguments."""

import operator
from typing import SupportsIndex

from anycomm._control import address as addresses
from anycomm._control.address import AddressError
from anycomm._core.communicator import Communicator
from anycomm._errors import BackendUnavailableError
from anycomm._runtime import exit_handlers, process
from anycomm._runtime.api import prepare
from anycomm._runtime.entering import enter
from anycomm._runtime.invitation import Invitation, group_size
from anycomm._runtime.lifecycle import communicator
from anycomm._runtime.settings import Settings
from anycomm._runtime.startup import Origin
from anycomm.plugin._registry import registry


@exit_handlers.deferring()
def connect(
    address: str | Invitation,
    rank: SupportsIndex | None = None,
    size: SupportsIndex | None = None,
    *,
    token: str | bytes | None = None,
    backend: str | None = None,
    timeout: float = 600.0,
    device: str | None = None,
    check: bool | None = None,
) -> Communicator:
    """A communicator of the processes that give this invitation, or this "host:port".

    There rank 0 listens, and if other hosts can reach it, all need one `token` or ANYCOMM_TOKEN.
    With no `rank`, this process waits as a newcomer until the members `rebuild`. It reads no
    launcher's variable; the other arguments are those of `init`.
    """
    if not isinstance(address, str | Invitation):
        raise TypeError(f'address is "host:port" or an Invitation; got a {type(address).__name__}')
    where = addresses.parse(str(address), token)
    size = None if size is None else group_size(size)
    if rank is not None:
        known = address._size if size is None and isinstance(address, Invitation) else size
        rank = _rank_in(rank, known)
        if size is None and not where.invited:
            raise AddressError("give size along with rank; only an invitation knows it by itself")
    settings = prepare(Settings(backend, timeout, device, check))
    if settings.backend and _needs_mpirun(settings.backend):
        if backend:
            raise BackendUnavailableError(
                f"backend {backend!r} is unavailable: it reaches only the ranks of one MPI "
                "launcher, so connect can't use it; use shm, a Gloo backend or NCCL"
            )
        settings = settings._replace(backend=None)  # that variable is for the launcher's own job
    process.enter_job()
    return communicator(enter(where, rank, size, settings, Origin()))


def _rank_in(rank: SupportsIndex, size: int | None) -> int:
    if isinstance(rank, bool) or not hasattr(rank, "__index__"):
        raise TypeError(f"rank is an integer, or None for a newcomer; got {rank!r}")
    number = operator.index(rank)
    if number < 0 or (size is not None and number >= size):
        raise ValueError(f"rank must be from 0 to {size - 1 if size else 'size - 1'}; got {number}")
    return number


def _needs_mpirun(backend: str) -> bool:
    infos = (entry.info for entry in registry().backends if entry.name == backend)
    return any(info and info.needs_mpirun for info in infos)
