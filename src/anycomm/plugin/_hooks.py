"""The hooks through which plugins are discovered, and the light descriptions they give."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import pluggy

from anycomm.plugin._arrays import ArrayAdapter
from anycomm.plugin._backend import Backend

API_VERSION = 1

hookimpl = pluggy.HookimplMarker("anycomm")
hookspec = pluggy.HookspecMarker("anycomm")


class BackendInfo(NamedTuple):
    """A backend, described without importing its library."""

    name: str
    api_version: int
    """The plugin API that the backend was written for. Write the number, not `API_VERSION`."""
    factory: Callable[[], type[Backend]]
    """Imports the library and gives the class."""
    memory: tuple[str, ...] = ("cpu",)
    """The kinds of device it runs on, its own first. Any backend can stage for the others."""
    unavailable: Callable[[], str | None] = lambda: None
    """Why it can't be used on this machine, with the fix; None if it can."""
    one_host: bool = False
    needs_mpirun: bool = False
    distributions: tuple[str, ...] = ()
    """The packages whose versions belong in a report."""


class ArrayInfo(NamedTuple):
    """An array framework, described without importing it."""

    name: str
    api_version: int
    factory: Callable[[], ArrayAdapter]
    types: tuple[str, ...]
    """Its array classes, each as `"module.Class"`. Subclasses count."""
    memory: tuple[str, ...] = ("cpu",)


class LibraryGroup(NamedTuple):
    """One of another library's groups, on one device, for `preflight` to warm up.

    It calls both functions once, on a thread. They return when the device has finished.
    """

    name: str
    """What the user calls it, for errors."""
    ranks: Sequence[int]
    """Its members in its own order, each by its rank in the adopted group."""
    all_gather: Callable[[bytes], list[bytes]]
    barrier: Callable[[], object]


class Adoption(NamedTuple):
    """A group of ranks that another library owns."""

    rank: int
    size: int
    backend: str
    """The backend that matches the group's library."""
    device: str | None
    all_gather: Callable[[bytes], list[bytes]]
    """Gathers through the group. Only `adopt` calls it, on a thread, with equal lengths."""
    groups: Callable[[], Sequence[LibraryGroup]] = tuple
    """The groups of the adopted object that this rank is in, the adopted group first. Those that
    have the same ranks must come in the same order on each."""


class Launch(NamedTuple):
    """What the launcher told this process."""

    launcher: str
    """One of none, anycomm, openmpi, mpich, pmix, flux, pals, jsrun, torchrun, paddle, slurm, env,
    and mpi for a launcher that only MPI knows. Any other that speaks PMI counts as mpich."""
    rank: int
    size: int
    local_rank: int | None
    local_size: int | None
    address: tuple[str, int] | None
    """The host and port at which to meet rank 0, if any was given."""
    job: str
    """Equal on the ranks of one attempt at one job, and on no other job's on their host. Empty if
    nothing tells this job from another."""


Broadcast = Callable[[str, bytes | None, float], bytes]
"""`broadcast(key, data, timeout)`: gives rank 0's `data` to every rank; the others pass None.

An `init` that is tried again after it failed to gather the ranks repeats its key and its data.
"""


class Hooks:
    """A plugin is a module, named in the `anycomm` entry-point group, with any of these."""

    @hookspec
    def anycomm_backends(self) -> Iterable[BackendInfo]:
        """The plugin's backends."""
        raise NotImplementedError

    @hookspec
    def anycomm_arrays(self) -> Iterable[ArrayInfo]:
        """The plugin's array frameworks."""
        raise NotImplementedError

    @hookspec(firstresult=True)
    def anycomm_adopt(self, obj: object) -> Adoption | None:
        """The group that `obj` stands for, or None if it is not this plugin's."""

    @hookspec(firstresult=True)
    def anycomm_rendezvous(self, launch: Launch) -> Broadcast | None:
        """A way to reach the other hosts that this launcher offers, or None."""

    @hookspec(firstresult=True)
    def anycomm_job_size(self, timeout: float) -> tuple[int, int] | None:
        """The number of ranks in the job and on this host, for a launcher that sets only ranks.

        Collective the first time. Raises BackendUnavailableError to say why it can't be found.
        """
