"""Chooses a backend that every rank can use."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

from anycomm._control.faults import name_ranks
from anycomm._errors import BackendUnavailableError
from anycomm._launch import mpi_launchers, queries
from anycomm._runtime.group import Group
from anycomm.plugin import Backend, BackendInfo, Launch
from anycomm.plugin._registry import registry

T = TypeVar("T")

DEFAULTS = {
    "cpu": ("shm", "mpi", "torch-gloo", "paddle-gloo"),
    "cuda": ("torch-nccl", "cupy-nccl", "paddle-nccl", "mpi"),
}


def choose(
    group: Group, named: str | None, device: str | None, found: Launch | None
) -> tuple[BackendInfo, type[Backend]]:
    """The backend named, or the first default, that every rank can use."""
    kind = device and device.partition(":")[0]
    names = [named] if named else DEFAULTS.get(kind or "cpu", ())
    refusals: list[BackendUnavailableError] = []
    for name in names:
        try:
            info = _on_all(group, partial(_usable, group, name, kind, found))
            # Only now, since loading MPI waits for every rank.
            return info, _on_all(group, partial(load, info, found))
        except BackendUnavailableError as error:
            if named:
                raise
            refusals.append(error)
    head = f"no default backend can be used for {kind or 'cpu'}; name one with `backend`"
    culprits = {rank for error in refusals for rank in error.ranks}
    raise BackendUnavailableError("\n  ".join([head, *map(str, refusals)]), culprits)


def _on_all(group: Group, attempt: Callable[[], T]) -> T:
    """Its result, unless it finds a backend unavailable on any rank."""
    try:
        result, problem = attempt(), ""
    except BackendUnavailableError as error:
        problem = str(error)
    problems = group.gather(problem)
    if unable := [rank for rank, text in enumerate(problems) if text]:
        where = "" if len(unable) == group.size else f"on {name_ranks(unable)}, "
        raise BackendUnavailableError(where + problems[unable[0]], unable)
    return result


def _usable(group: Group, name: str, kind: str | None, found: Launch | None) -> BackendInfo:
    info = registry().backend(name)
    launcher = found.launcher if found and found.size > 1 else None
    if info.one_host and not group.on_one_host():
        hosts = len(set(group.job.hosts))
        problem = f"it needs one host, and these ranks are on {hosts}; use mpi or a Gloo backend"
    elif info.needs_mpirun and group.job.has_entrance:
        problem = "it reaches only the ranks of an MPI launcher, and these met without one"
    elif info.needs_mpirun and launcher not in (None, "slurm", *mpi_launchers.NAMES):
        problem = (
            f"it needs an MPI launcher, but these ranks were started by {launcher!r}; "
            f"use mpirun and leave RANK unset, or `anycomm run --backend {name}`"
        )
    elif kind and kind not in info.memory and "cpu" not in info.memory:
        problem = f"it runs on {' or '.join(info.memory)}, not {kind}; leave `device` out"
    else:
        return info
    raise BackendUnavailableError(f"backend {name!r} is unavailable: {problem}")


def load(info: BackendInfo, found: Launch | None = None) -> type[Backend]:
    try:
        kind = info.factory()
    except BackendUnavailableError:
        raise
    except Exception as error:
        raise BackendUnavailableError(
            f"backend {info.name!r} is unavailable: its library failed to load: "
            f"{type(error).__name__}: {error}"
        ) from error
    if info.needs_mpirun and found and (problem := _contradiction(found)):
        raise BackendUnavailableError(f"backend {info.name!r} is unavailable: {problem}")
    return kind


def _contradiction(found: Launch) -> str | None:
    """How the world that MPI sees, now that it has started, differs from the launcher's."""
    world = queries.running_mpi()
    if world and world.size < found.size:
        return (
            f"the job has {found.size} ranks, but MPI sees a world of {world.size}; use the mpirun "
            "or mpiexec that came with the library that mpi4py loads"
        )
    if world and world.size > 1 and found.launcher == "none":
        return (
            f"MPI sees a world of {world.size}, from a launcher that anycomm doesn't know; import "
            "mpi4py.MPI before init to join it, or set WORLD_SIZE=1 to run alone"
        )
    return None
