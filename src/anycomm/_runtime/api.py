"""The functions that give a process a communicator: `init`, `adopt` and `connect`."""

import operator
import os
import sys
from typing import SupportsIndex

from anycomm._control import address as addresses
from anycomm._control.address import AddressError
from anycomm._core.communicator import Communicator
from anycomm._errors import BackendUnavailableError, CommError
from anycomm._launch.detect import detect
from anycomm._runtime import exit_handlers, process, restarts, startup
from anycomm._runtime.adoption import adoption_of
from anycomm._runtime.entering import enter
from anycomm._runtime.invitation import Invitation, group_size
from anycomm._runtime.join import join
from anycomm._runtime.lifecycle import communicator
from anycomm._runtime.settings import Settings
from anycomm._runtime.startup import Origin
from anycomm.plugin import Adoption, Launch
from anycomm.plugin._registry import registry


def init(
    backend: str | None = None,
    *,
    timeout: float = 600.0,
    device: str | None = None,
    check: bool | None = None,
) -> Communicator:
    """Join the ranks that the launcher started, or make a world of one. Collective.

    With no `backend` it takes ANYCOMM_BACKEND, else the first that every rank can use. `device` is
    "cpu", "cuda" or "kind:N". `check=True` compares calls before data moves on NCCL too, and
    `check=False` only compares in the background.
    """
    return _start(Settings(backend, timeout, device, check), None)


def adopt(
    obj: object,
    *,
    backend: str | None = None,
    timeout: float = 600.0,
    device: str | None = None,
    check: bool | None = None,
) -> Communicator:
    """A communicator with the ranks of another library's group. Collective among them.

    It has channels of its own, on the backend that matches the group unless one is named.
    """
    adoption = adoption_of(obj)
    device = device or (adoption.device if backend is None else None)
    return _start(Settings(backend or adoption.backend, timeout, device, check), adoption)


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
    settings = _prepare(Settings(backend, timeout, device, check))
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


def _prepare(settings: Settings) -> Settings:
    # A free-threaded Python takes the GIL up again for the compiled core, unless it is forbidden.
    if not getattr(sys, "_is_gil_enabled", lambda: True)():
        raise CommError("anycomm needs the GIL; run Python without PYTHON_GIL=0 or -X gil=0")
    process.install()
    return settings.checked()


@exit_handlers.deferring()
def _start(settings: Settings, adoption: Adoption | None) -> Communicator:
    settings = _prepare(settings)
    found = detect(timeout=settings.timeout) if adoption is None else _detect_leniently()
    origin = Origin(None if adoption else found, None if found.size == 1 else found.local_rank)
    if not adoption and (number := restarts.process_number(found, os.environ)) is not None:
        process.enter_job()
        name = restarts.entrance_name(found.job)
        return communicator(enter(name, found.rank, found.size, settings, origin, number))
    if (adoption or found).size > 1:
        process.enter_job()
    group = startup.first_group(join(found, adoption, settings.timeout), settings)
    with startup.closed_on_failure(group):
        startup.start(group, settings, origin)
    return communicator(group)


def _detect_leniently() -> Launch:
    """An adopted group needs no launcher, so its variables are only a hint."""
    try:
        return detect(timeout=None)
    except ValueError:
        return detect({})
