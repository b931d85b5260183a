"""The check that a job runs before it loads its model."""

import socket
from typing import Any, NamedTuple

import numpy as np

import anycomm
from anycomm import _arrays
from anycomm._core import clock
from anycomm._errors import CommError
from anycomm._introspect import _group, device_arrays
from anycomm._launch.detect import detect
from anycomm._runtime import warm_up
from anycomm._runtime.adoption import adoption_of
from anycomm.plugin import Adoption, LibraryGroup


class PreflightReport(NamedTuple):
    """What `preflight` found. It exists only if the check passed; print it for a summary."""

    size: int
    backend: str | None
    """None if no communicator was needed."""
    hosts: tuple[str, ...]
    """Each rank's host name, in rank order."""
    devices: tuple[str, ...]
    """Each rank's device, in rank order."""
    seconds: float

    @property
    def tested(self) -> bool:
        """False outside a parallel job."""
        return self.size > 1

    def __str__(self) -> str:
        if not self.tested:
            return "preflight: this is not a parallel job, so there is nothing to test"
        hosts = len(set(self.hosts))
        kinds = ", ".join(dict.fromkeys(device.partition(":")[0] for device in self.devices))
        return (
            f"preflight passed: {self.size} ranks on {hosts} host{'s' * (hosts > 1)}, "
            f"{self.backend} on {kinds}, in {self.seconds:.3f} s"
        )


def preflight(comm: object = None, *, timeout: float = 60.0) -> PreflightReport:
    """Prove that all ranks are there, in order, and can move data on their devices. Collective.

    `comm` is a Communicator, whose connections this warms up; or anything that `adopt` takes, whose
    own groups it warms up too; or None for the launcher's world. Raises a `CommError` that names
    the ranks at fault if the whole check has not passed within `timeout` seconds.
    """
    if not timeout > 0:
        raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}")
    began = clock.now()
    if isinstance(comm, anycomm.Communicator):
        return _check(comm, began, timeout)
    if comm is not None:
        return _check_adopted(adoption_of(comm), began, timeout)
    if detect().size == 1:
        return PreflightReport(1, None, (socket.gethostname(),), ("cpu",), 0.0)
    with anycomm.init(timeout=timeout) as own:
        return _check(own, began, timeout)


def _check_adopted(adoption: Adoption, began: float, timeout: float) -> PreflightReport:
    theirs = adoption.groups()
    with _adopt(adoption, theirs[0] if theirs else None, timeout) as own:
        report = _check(own, began, timeout)
        failure = warm_up.warm_up(_group(own), theirs, began + timeout, timeout)
    if failure:
        raise failure
    return report._replace(seconds=clock.now() - began)


def _adopt(adoption: Adoption, group: LibraryGroup | None, timeout: float) -> anycomm.Communicator:
    """The ranks meet through the adopted group, so a failure to meet names it."""
    if group is None:
        return anycomm.adopt(adoption, timeout=timeout)

    def all_gather(data: bytes) -> list[bytes]:
        try:
            return adoption.all_gather(data)
        except Exception as error:
            text = f"on rank {adoption.rank}, {warm_up.reason(error)}"
            raise CommError(text, [adoption.rank]) from error

    try:
        return anycomm.adopt(adoption._replace(all_gather=all_gather), timeout=timeout)
    except CommError as error:
        error.args = (f"preflight failed in {warm_up.title(group)}: {error}",)
        raise


def _check(comm: anycomm.Communicator, began: float, timeout: float) -> PreflightReport:
    def left() -> float:
        return max(began + timeout - clock.now(), 0.1)

    def on_device(value: int) -> Any:
        return _arrays.from_numpy(np.array([value], np.int64), device_arrays(comm), comm.device)

    ids = comm.all_gather(on_device(comm.rank), timeout=left())
    # Libraries connect for messages apart from collectives, and only on first use.
    before, after = (comm.rank - 1) % comm.size, (comm.rank + 1) % comm.size
    passed = on_device(-1)
    comm.exchange([(on_device(comm.rank), after)], [(passed, before)], timeout=left())
    # On a GPU the calls above were only enqueued. This waits for them, with a deadline.
    comm.barrier(timeout=left())
    order, neighbour = _arrays.to_numpy(ids).ravel().tolist(), int(_arrays.to_numpy(passed)[0])
    fault = None
    if order != list(range(comm.size)):
        fault = f"gathered the rank ids as {warm_up.misplaced(order, range(comm.size))}"
    elif neighbour != before:
        fault = f"received {neighbour} as the id of rank {before}"
    # Share the findings, so that all ranks pass or fail together.
    reports = comm.all_gather_object(
        (socket.gethostname(), str(comm.device), fault), timeout=left()
    )
    hosts, devices, faults = zip(*reports, strict=True)
    if wrong := [rank for rank, fault in enumerate(faults) if fault]:
        error = CommError(
            f"preflight failed on {comm.backend}: rank {wrong[0]} {faults[wrong[0]]}; the library "
            f"or the hardware corrupts data; run `anycomm check --backend {comm.backend}`",
            wrong,
        )
        group = _group(comm)
        raise group.job.with_hosts(error, [group.members[rank] for rank in wrong])
    return PreflightReport(comm.size, comm.backend, hosts, devices, clock.now() - began)
