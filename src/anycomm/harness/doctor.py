"""Examines a job: the preflight on each backend, each rank's facts, and what looks wrong."""

import contextlib
import os
import platform
import socket
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from importlib import metadata
from typing import NamedTuple

import anycomm
from anycomm._control import network
from anycomm._launch.detect import detect
from anycomm.harness.doctor_probes import Finding, probe
from anycomm.plugin._registry import registry

_LIBRARY_VARIABLES = ("ANYCOMM_", "NCCL_", "GLOO_", "TORCH_NCCL_")
_NOT_COMPARED = ("ANYCOMM_TOKEN", "ANYCOMM_JOB", "ANYCOMM_ADDR", "NCCL_HOSTID")


class Facts(NamedTuple):
    """What one rank reports about its host and software."""

    rank: int
    host: str
    host_key: str
    """Equal for ranks that can share memory."""
    cores: frozenset[int]
    backends: tuple[str, ...]
    versions: dict[str, str]
    variables: dict[str, str]


class BackendResult(NamedTuple):
    """The preflight on one backend."""

    backend: str
    status: str
    """passed, failed, unavailable or skipped."""
    message: str = ""
    devices: tuple[str, ...] = ()


class Diagnosis(NamedTuple):
    launcher: str
    size: int
    ranks: list[Facts]
    """Every rank's facts, or only this rank's if the ranks could not connect."""
    results: list[BackendResult]
    findings: dict[Finding, list[int]]
    """Each with the ranks that it concerns."""

    @property
    def all_joined(self) -> bool:
        return len(self.ranks) == self.size

    @property
    def healthy(self) -> bool:
        statuses = {result.status for result in self.results}
        fatal = any(finding.fatal for finding in self.findings)
        return "passed" in statuses and not statuses & {"failed", "unavailable"} and not fatal


def diagnose(
    backends: Sequence[str],
    *,
    named: bool,
    device: str | None = None,
    timeout: float = 60.0,
    progress: Callable[[str], None] = lambda backend: None,
) -> Diagnosis:
    """Collective. `backends` are those that the user `named`, or else all that this rank has."""
    launch = detect()
    ranks = [_facts(launch.rank, backends)]
    seen = {launch.rank: probe(launch, launch.local_size not in (None, launch.size))}
    results: list[BackendResult] = []
    # Ranks may have different backends installed, so first connect on one that all of them have.
    for first in backends if named else [None]:
        try:
            with anycomm.init(first, timeout=timeout, device=device) as comm:
                everyone = comm.all_gather_object(ranks[0])
                several_hosts = len({facts.host_key for facts in everyone}) > 1
                seen = dict(enumerate(comm.all_gather_object(probe(launch, several_hosts))))
        except anycomm.CommError as error:
            results.append(_failure(first or "start-up", named, error))
            if results[-1].status == "failed":
                break
        else:
            ranks, results = (
                everyone,
                list(_test_backends(everyone, named, device, timeout, progress)),
            )
            break
    findings: dict[Finding, list[int]] = defaultdict(list)
    for rank, found in seen.items():
        for finding in found:
            findings[finding].append(rank)
    return Diagnosis(launch.launcher, launch.size, ranks, results, {**findings, **_compare(ranks)})


def majority(tables: Sequence[dict[str, str]]) -> dict[str, str | None]:
    """For each key, the value that most ranks have; None if most have none."""
    keys = dict.fromkeys(key for table in tables for key in table)
    return {key: Counter(table.get(key) for table in tables).most_common(1)[0][0] for key in keys}


def _test_backends(
    ranks: Sequence[Facts],
    named: bool,
    device: str | None,
    timeout: float,
    progress: Callable[[str], None],
) -> Iterator[BackendResult]:
    several_hosts = len({facts.host_key for facts in ranks}) > 1
    lost = False
    for name in dict.fromkeys(name for facts in ranks for name in facts.backends):
        if lost:
            yield BackendResult(name, "skipped", "a rank was lost before its turn")
        elif several_hosts and not named and _reaches_one_host(name):
            yield BackendResult(name, "skipped", "it reaches one host, and the job spans more")
        else:
            progress(name)
            try:
                with anycomm.init(name, timeout=timeout, device=device) as comm:
                    report = anycomm.preflight(comm, timeout=timeout)
            except anycomm.CommError as error:
                lost = isinstance(error, anycomm.PeerLostError)
                yield _failure(name, named, error)
            else:
                yield BackendResult(name, "passed", devices=report.devices)


def _failure(name: str, named: bool, error: anycomm.CommError) -> BackendResult:
    refused = named and isinstance(error, anycomm.BackendUnavailableError)
    return BackendResult(
        name, "unavailable" if refused else "failed", f"{type(error).__name__}: {error}"
    )


def _reaches_one_host(name: str) -> bool:
    return any(e.name == name and e.info and e.info.one_host for e in registry().backends)


def _facts(rank: int, backends: Sequence[str]) -> Facts:
    versions = {"python": platform.python_version(), "anycomm": anycomm.__version__}
    libraries = [name for e in registry().backends if e.info for name in e.info.distributions]
    for name in dict.fromkeys(["numpy", *libraries]):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    variables = {
        name: value
        for name, value in sorted(os.environ.items())
        if name.startswith(_LIBRARY_VARIABLES) and name not in _NOT_COMPARED
    }
    cores = frozenset(os.sched_getaffinity(0))
    return Facts(
        rank, socket.gethostname(), network.host_key(), cores, (*backends,), versions, variables
    )


def _compare(ranks: Sequence[Facts]) -> dict[Finding, list[int]]:
    """Problems that show only when the ranks are compared: versions, and shared cores."""
    findings: dict[Finding, list[int]] = defaultdict(list)
    for name, common in majority([facts.versions for facts in ranks]).items():
        for facts in ranks:
            if (own := facts.versions.get(name)) != common:
                cause = f"{name} is {own or 'absent'}, but {common or 'absent'} on other ranks"
                fix = "install the same version on every host"
                findings[Finding("versions", cause, fix)].append(facts.rank)
    hosts = defaultdict(list)
    for facts in ranks:
        hosts[facts.host_key].append(facts)
    for same_host in hosts.values():
        cores = len(frozenset().union(*(facts.cores for facts in same_host)))
        if len(same_host) > cores:
            cause = f"{len(same_host)} ranks share {cores} core{'s' * (cores > 1)} on one host"
            finding = Finding("launcher", cause, "for speed, start at most one rank a core")
            findings[finding] += [facts.rank for facts in same_host]
    return findings
