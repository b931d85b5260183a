"""Brings a communicator up: `init`, `adopt` and `split`."""

import contextlib
import json
import math
import os
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from anycomm._arrays.device_staging import DeviceStaging
from anycomm._containers import collectives as container_collectives
from anycomm._containers import messages as container_messages
from anycomm._control import network
from anycomm._control.faults import Fault, alike, list_ranks
from anycomm._core.arguments import check_timeout
from anycomm._core.call_log import Call
from anycomm._core.checker import Checker
from anycomm._core.communicator import Communicator
from anycomm._core.compiled_driver import CompiledDriver
from anycomm._core.drivers import Driver
from anycomm._core.embedded import Embedded
from anycomm._core.in_band import InBandChecker
from anycomm._core.shared_check import SharedChecker
from anycomm._launch.detect import detect
from anycomm._objects.transfer import ObjectCalls
from anycomm._runtime import (
    across_hosts,
    backend_choice,
    descriptors,
    device_choice,
    exit_handlers,
    identities,
    process,
    shutdown,
)
from anycomm._runtime.adoption import adoption_of
from anycomm._runtime.arrivals import arrivals_for
from anycomm._runtime.background_check import HubChecker
from anycomm._runtime.bootstrap import GroupBootstrap
from anycomm._runtime.drivers import driver_for
from anycomm._runtime.group import Group
from anycomm._runtime.join import join
from anycomm.plugin import Adoption, Backend, Launch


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


class Settings(NamedTuple):
    backend: str | None
    timeout: float
    device: str | None
    check: bool | None
    two_levels: bool = True

    def checked(self) -> "Settings":
        backend, timeout, device, check, _ = self
        if backend is not None and not isinstance(backend, str):
            raise TypeError(f"backend is a name, such as 'shm'; got {backend!r}")
        check_timeout(timeout)
        if check is not None and not isinstance(check, bool):
            raise TypeError(f"check is True, False or None; got {check!r}")
        if device is not None:
            device = "cpu" if str(device) == "cpu:0" else str(device)
            if not re.fullmatch(r"(?!cpu:)[a-z][a-z0-9_]*(:\d+)?", device):
                raise ValueError(f"device is 'cpu', 'cuda' or 'kind:N'; got {self.device!r}")
        backend = backend or os.environ.get("ANYCOMM_BACKEND") or None
        timeout = 600.0 if timeout is None else float(timeout)
        return Settings(backend, timeout, device, check, across_hosts.wants_two_levels())


class Lifecycle:
    """What a Communicator leaves to the runtime."""

    def __init__(self, group: Group) -> None:
        self.group, self.backend, self.local_rank = group, group.name, group.job.local_rank
        self.close = partial(shutdown.close, group)
        self.leave = partial(shutdown.leave, group)
        self.split = partial(_split, group)

    def abort(self, reason: object) -> None:
        self.group.abort(f"rank {self.group.job.rank} aborted: {reason}")
        self.group.raised = True

    def embed(self) -> Embedded:
        """Put the communicator under another library's interface."""
        self.group.job.embedded = True
        return Embedded(self.group.executor, self)

    def companion(self) -> Communicator:
        """A second communicator, for messages. Collective, but not counted as a call."""
        second = _split(self.group, "init", 0, 0, None, 1)
        assert second is not None
        other = second._lifecycle.group
        self.group.companion, other.companion = other, self.group
        return second

    def set_timeout(self, seconds: float) -> None:
        check_timeout(seconds)
        self.group.timeout = seconds


def _communicator(group: Group) -> Communicator:
    return Communicator(group.executor, ObjectCalls(group.executor), Lifecycle(group))


@contextlib.contextmanager
def _starting(group: Group) -> Iterator[None]:
    """Start-up has the deadlines and the errors of any call, and a failed one leaves nothing."""
    group.job.add(group)
    try:
        with group.begin("init"):
            yield
            group.gather("")  # so that one rank's failure to start is every rank's
    except BaseException:
        shutdown.close(group, None)
        raise


@exit_handlers.deferring()
def _start(settings: Settings, adoption: Adoption | None) -> Communicator:
    process.install()
    settings = settings.checked()
    found = detect(timeout=settings.timeout) if adoption is None else _detect_leniently()
    if (adoption or found).size > 1:
        process.enter_job()
    job = join(found, adoption, settings.timeout)
    group = Group(job, 0, list(range(job.size)), settings.timeout)
    group.name, group.check_setting = settings.backend or "anycomm", settings.check
    group.two_levels = settings.two_levels
    with _starting(group):
        processes = _introduce(group, settings, found)
        launch = None if adoption else found
        info, kind = backend_choice.choose(group, settings.backend, settings.device, launch)
        group.name = info.name
        wanted = settings.device or (info.memory[0] if settings.backend else "cpu")
        if wanted != "cpu":
            device_choice.bind(group, wanted, kind.arrays, exclusive="cpu" not in info.memory)
        _connect(group, kind, lambda boot, _: kind(job.rank, job.size, group.device, boot))
    job.identities = processes
    return _communicator(group)


def _detect_leniently() -> Launch:
    """An adopted group needs no launcher, so its variables are only a hint."""
    try:
        return detect(timeout=None)
    except ValueError:
        return detect({})


def _introduce(group: Group, settings: Settings, found: Launch) -> list[str]:
    """Learn the ranks' hosts, and that they ask for one thing. Gives their identities."""
    job = group.job
    kind = settings.device and settings.device.partition(":")[0]
    asked = f"backend={settings.backend!r}, device={kind!r}, check={settings.check!r}"
    asked += "" if settings.two_levels else f", {across_hosts.SWITCH}=0"
    name = os.urandom(6).hex() if job.rank == 0 else ""
    texts = group.gather(json.dumps([network.host_key(), asked, name]))
    records = {text: json.loads(text) for text in set(texts)}  # about one for each host
    job.hosts = [records[text][0] for text in texts]
    job.several_hosts = len(set(job.hosts)) > 1
    local = job.hosts[: job.rank].count(job.hosts[job.rank])
    job.local_rank = local if found.local_rank is None or found.size == 1 else found.local_rank
    askers = alike({rank: records[text][1] for rank, text in enumerate(texts)})
    if len(askers) > 1:
        entries = ((f"init({text})", ranks) for text, ranks in askers.items())
        calls = ", ".join(list_ranks(entries, job.size))
        job.report(Fault("mismatch", group.members, f"init differs: {calls}"))
        raise group.error()
    return identities.gather(group, records[texts[0]][2])


def _connect(
    group: Group,
    kind: type[Backend],
    make: Callable[[GroupBootstrap, int], Backend | None],
    channels: int = 2,
) -> None:
    """Build the channels for messages and for collectives, and choose the drivers and checker.

    A communicator with one channel is only for messages.
    """
    bootstrap = GroupBootstrap(group)
    for channel in range(channels):
        # Gloo connects to every rank, and aborts the process if it runs out of descriptors there.
        if shortage := descriptors.shortage(descriptors.SPARE + group.size * kind.blocking):
            raise shortage
        with group.procedure.in_library():
            backend = make(bootstrap, channel)
        assert backend is not None, "split gave no backend for a color"
        group.drivers.append(driver_for(group, backend))
    checker = _checker(group, group.drivers[0], bootstrap)
    if not bootstrap.one_host and _works_on_host(group.drivers[0]):
        across_hosts.extend(group, isinstance(checker, InBandChecker))
    messages, collectives = group.drivers[0], group.drivers[-1]
    staging = partial(DeviceStaging, group.device, group.framework)
    containers = container_collectives.prepare, container_messages.prepare
    arrivals = arrivals_for(group, checker)
    group.executor.connect(
        messages, collectives, checker, arrivals, group.device, staging, *containers
    )


def _works_on_host(driver: Driver) -> bool:
    return driver.addresses_host and not driver.stream_ordered


def _checker(group: Group, driver: Driver, bootstrap: GroupBootstrap) -> Checker:
    backend = driver.backend
    if group.size == 1:
        return Checker()
    # A library that gives up on a late peer must not be called until the peers are there.
    gives_up, check = math.isfinite(backend.max_wait), group.check_setting
    framed = not bootstrap.one_host and _works_on_host(driver) and not gives_up
    if (framed or CompiledDriver.can_drive(backend)) and check is not False:
        return InBandChecker()
    if bootstrap.one_host and not backend.stream_ordered and (check is not False or gives_up):
        memory = bootstrap.shared_memory(SharedChecker.nbytes(group.size))
        return SharedChecker(memory, group.rank, group.size, backend.blocking or gives_up)
    return HubChecker(group, driver, bool(check) or gives_up)


def _split(
    parent: Group,
    call: Call | str,
    color: int | None,
    key: int,
    timeout: float | None,
    channels: int,
) -> Communicator | None:
    """The ranks have met, and agree that they are splitting."""
    with parent.begin(call, timeout) as procedure:
        proposal = os.urandom(6).hex() if parent.rank == 0 else ""
        records = [json.loads(text) for text in parent.gather(json.dumps([color, key, proposal]))]
        with procedure.exclusive():
            if color is None:
                with procedure.in_library():
                    for driver in parent.drivers[:channels]:
                        driver.backend.split(None, 0, 0, GroupBootstrap(parent))
                return None
            order = sorted((r[1], rank) for rank, r in enumerate(records) if r[0] == color)
            return _child(parent, [rank for _, rank in order], int(records[0][2], 16), channels)


def _child(parent: Group, ranks: list[int], first_key: int, channels: int) -> Communicator:
    job, color = parent.job, min(ranks)
    members = [parent.members[rank] for rank in ranks]
    child = Group(job, first_key + 1 + color, members, parent.timeout)
    child.name, child.check_setting = parent.name, parent.check_setting
    child.device, child.framework = parent.device, parent.framework
    child.two_levels = parent.two_levels
    if child.size > 1:
        job.send({"t": "open", "id": child.key, "members": members})

    def make(bootstrap: GroupBootstrap, channel: int) -> Backend | None:
        return parent.drivers[channel].backend.split(color, child.rank, child.size, bootstrap)

    with _starting(child):
        _connect(child, type(parent.drivers[0].backend), make, channels)
    return _communicator(child)
