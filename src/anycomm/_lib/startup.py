"""Brings a communicator up: `init`, `adopt` and `split`."""

import contextlib
import json
import math
import os
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple, TypeVar

from anycomm._control import network
from anycomm._control.faults import Fault, name_ranks
from anycomm._device import CPU
from anycomm._errors import BackendUnavailableError
from anycomm._launch import detect
from anycomm._lib import arguments, collectives, devices, lifetime
from anycomm._lib.bootstrap import GroupBootstrap, on_one_host
from anycomm._lib.engine import Engine
from anycomm._lib.link import Link
from anycomm._native.recorder import Board
from anycomm._runtime.join import join
from anycomm.plugin import Adoption, Backend, BackendInfo, Launch
from anycomm.plugin._registry import registry

T = TypeVar("T")

_DEFAULTS = {
    "cpu": ("shm", "mpi", "torch-gloo", "paddle-gloo"),
    "cuda": ("torch-nccl", "cupy-nccl", "paddle-nccl", "mpi"),
}


class Request(NamedTuple):
    backend: str | None
    timeout: float
    device: str | None
    check: bool | None

    def checked(self) -> "Request":
        backend, timeout, device, check = self
        if backend is not None and not isinstance(backend, str):
            raise TypeError(f"backend is a name, such as 'shm'; got {backend!r}")
        arguments.check_timeout(timeout)
        if check is not None and not isinstance(check, bool):
            raise TypeError(f"check is True, False or None; got {check!r}")
        if device is not None:
            device = "cpu" if str(device) == "cpu:0" else str(device)
            if not re.fullmatch(r"(?!cpu:)[a-z][a-z0-9_]*(:\d+)?", device):
                raise ValueError(f"device is 'cpu', 'cuda' or 'kind:N'; got {self.device!r}")
        backend = backend or os.environ.get("ANYCOMM_BACKEND") or None
        return Request(backend, 600.0 if timeout is None else float(timeout), device, check)


@contextlib.contextmanager
def _starting(engine: Engine) -> Iterator[None]:
    """Start-up has the deadlines and the errors of any call, and a failed one leaves nothing."""
    engine.enter(engine.aside("init"), None)
    engine.job.add(engine)
    try:
        yield
        engine.inside = False
        engine.gather("")  # so that one rank's failure to start is every rank's
    except BaseException as error:
        try:
            engine.failed(error, None)
        finally:
            lifetime.close(engine, None)
    engine.current = None


def start(request: Request, adoption: Adoption | None) -> Engine:
    request = request.checked()
    found = detect.detect() if adoption is None else _detect_leniently()
    lifetime.install()
    job = join(found, adoption, request.timeout)
    engine = Engine(job, 0, list(range(job.size)), request.timeout)
    engine.name = request.backend or "anycomm"
    with _starting(engine):
        identities = _introduce(engine, request, found)
        info, kind = _choose(engine, request, None if adoption else found)
        engine.name = info.name
        wanted = request.device or (info.memory[0] if request.backend else "cpu")
        if wanted != "cpu":
            devices.bind(engine, wanted, kind.arrays, exclusive="cpu" not in info.memory)
        _connect(
            engine, request.check, lambda boot, _: kind(job.rank, job.size, engine.device, boot)
        )
    job.identities = identities
    lifetime.close_at_exit()
    return engine


def _detect_leniently() -> Launch:
    """An adopted group needs no launcher, so its variables are only a hint."""
    try:
        return detect.detect()
    except ValueError:
        return detect.detect({})


def _introduce(engine: Engine, request: Request, found: Launch) -> list[str]:
    """Learn the ranks' hosts, and that they ask for one thing. Gives their identities."""
    job = engine.job
    kind = request.device and request.device.partition(":")[0]
    asked = f"backend={request.backend!r}, device={kind!r}, check={request.check!r}"
    cards = [json.loads(card) for card in engine.gather(json.dumps([network.host_key(), asked]))]
    job.hosts = [host for host, _ in cards]
    local = job.hosts[: job.rank].count(job.hosts[job.rank])
    job.local_rank = local if found.local_rank is None or found.size == 1 else found.local_rank
    camps: dict[str, list[int]] = {}
    for rank, (_, theirs) in enumerate(cards):
        camps.setdefault(theirs, []).append(rank)
    if len(camps) > 1:
        calls = ", ".join(f"{name_ranks(ranks)} init({text})" for text, ranks in camps.items())
        job.report(Fault("mismatch", engine.members, f"init differs: {calls}"))
        raise engine.error()
    return engine.gather(lifetime.identity())


def _choose(
    engine: Engine, request: Request, found: Launch | None
) -> tuple[BackendInfo, type[Backend]]:
    """The backend named, or the first default, that every rank can use."""
    kind = request.device and request.device.partition(":")[0]
    names = [request.backend] if request.backend else _DEFAULTS.get(kind or "cpu", ())
    refusals: list[BackendUnavailableError] = []
    for name in names:
        try:
            info = _on_all(engine, partial(_usable, engine, name, kind, found))
            # Only now, since loading MPI waits for every rank.
            return info, _on_all(engine, partial(_load, info))
        except BackendUnavailableError as error:
            if request.backend:
                raise
            refusals.append(error)
    head = f"no default backend can be used for {kind or 'cpu'}; name one with `backend`"
    culprits = {rank for error in refusals for rank in error.ranks}
    raise BackendUnavailableError("\n  ".join([head, *map(str, refusals)]), culprits)


def _on_all(engine: Engine, attempt: Callable[[], T]) -> T:
    """Its result, unless it finds a backend unavailable on any rank."""
    try:
        result, problem = attempt(), ""
    except BackendUnavailableError as error:
        problem = str(error)
    engine.inside = False
    problems = engine.gather(problem)
    if unable := [rank for rank, text in enumerate(problems) if text]:
        where = "" if len(unable) == engine.size else f"on {name_ranks(unable)}, "
        raise BackendUnavailableError(where + problems[unable[0]], unable)
    return result


def _usable(engine: Engine, name: str, kind: str | None, found: Launch | None) -> BackendInfo:
    info = registry().backend(name)
    launcher = found.launcher if found and found.size > 1 else None
    if info.one_host and not on_one_host(engine):
        hosts = len(set(engine.job.hosts))
        problem = f"it needs one host, and these ranks are on {hosts}; use mpi or a Gloo backend"
    elif info.needs_mpirun and launcher not in (None, "openmpi", "mpich", "slurm"):
        problem = (
            f"it needs an MPI launcher, but these ranks were started by {launcher!r}; "
            f"use mpirun, or `anycomm run --backend {name}`"
        )
    elif kind and kind not in info.memory and "cpu" not in info.memory:
        problem = f"it runs on {' or '.join(info.memory)}, not {kind}; leave `device` out"
    else:
        return info
    raise BackendUnavailableError(f"backend {name!r} is unavailable: {problem}")


def _load(info: BackendInfo) -> type[Backend]:
    try:
        return info.factory()
    except BackendUnavailableError:
        raise
    except Exception as error:
        raise BackendUnavailableError(
            f"backend {info.name!r} is unavailable: its library failed to load: "
            f"{type(error).__name__}: {error}"
        ) from error


def _connect(
    engine: Engine, check: bool | None, make: Callable[[GroupBootstrap, int], Backend | None]
) -> None:
    """Build the two channels, and settle how calls are checked."""
    bootstrap = GroupBootstrap(engine)
    for channel in range(2):
        engine.inside = True
        backend = make(bootstrap, channel)
        engine.inside = False
        assert backend is not None, "split gave no backend for a color"
        engine.links.append(Link(backend))
    first, second = (link.backend for link in engine.links)
    engine.check_setting = check
    engine.stream_ordered, engine.rendezvous = first.stream_ordered, first.blocking
    if engine.size == 1:
        return
    impatient = math.isfinite(first.max_wait)
    if bootstrap.one_host and not first.stream_ordered and (check is not False or impatient):
        memory = bootstrap.shared_memory(Board.nbytes(engine.size))
        engine.board = Board(memory, engine.rank, engine.size)
        engine.rendezvous |= impatient
    else:
        engine.unchecked = []
        engine.strict = engine.ledger.holds_messages = bool(check) or impatient
    simple = engine.board is not None or not (engine.strict or first.blocking)
    if simple and first.addresses(CPU) and not first.stream_ordered:
        engine.connect(first, second)


def split(parent: Engine, color: int | None, key: int, timeout: float | None) -> Engine | None:
    call = parent.note("split")
    direct = parent.direct(False)
    steps = collectives.arrival(parent, call, direct, always=True)
    if direct:
        parent.run([call], steps, timeout, 0, None)
    else:
        parent.submit([call], steps, timeout, 0, None).wait()
    parent.wanted = True
    with parent.lock:
        parent.wanted = False
        parent.enter(call, timeout)
        try:
            child = _child(parent, color, key)
        except BaseException as error:
            parent.failed(error, None)
        parent.current, parent.inside = None, False
    return child


def _child(parent: Engine, color: int | None, key: int) -> Engine | None:
    job = parent.job
    proposal = os.urandom(6).hex() if parent.rank == 0 else ""
    cards = [json.loads(card) for card in parent.gather(json.dumps([color, key, proposal]))]
    if color is None:
        parent.inside = True
        for link in parent.links:
            link.backend.split(None, 0, 0, GroupBootstrap(parent))
        return None
    ranks = sorted((card[1], rank) for rank, card in enumerate(cards) if card[0] == color)
    members = [parent.members[rank] for _, rank in ranks]
    number = min(rank for _, rank in ranks)
    child = Engine(job, int(cards[0][2], 16) + 1 + number, members, parent.timeout)
    child.name, child.device, child.arrays = parent.name, parent.device, parent.arrays
    if child.size > 1:
        job.send({"t": "open", "id": child.key, "members": members})

    def make(bootstrap: GroupBootstrap, channel: int) -> Backend | None:
        return parent.links[channel].backend.split(number, child.rank, child.size, bootstrap)

    with _starting(child):
        _connect(child, parent.check_setting, make)
    return child
