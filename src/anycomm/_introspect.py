"""What the harness and the pipeline may know about a communicator beyond its public calls."""

from collections.abc import Callable
from typing import Any

from anycomm._arrays.device_staging import DeviceStaging
from anycomm._core.communicator import Communicator
from anycomm._core.procedure import Procedure
from anycomm._core.steps import Steps
from anycomm._core.view import view_of
from anycomm._runtime.background_check import HubChecker
from anycomm._runtime.group import Group
from anycomm.plugin import Buffer


def _group(comm: Communicator) -> Group:
    group: Group = comm._lifecycle.group
    return group


def last_path(comm: Communicator) -> str:
    """How the latest call ran: native, generic or staged."""
    return _group(comm).executor.last_path


def one_host(comm: Communicator) -> bool:
    return _group(comm).on_one_host()


def stream_ordered(comm: Communicator) -> bool:
    return _group(comm).executor.message_driver.stream_ordered


def device_arrays(comm: Communicator) -> str:
    """The framework that allocates memory on the communicator's device."""
    return _group(comm).framework or "numpy"


def post_without_meeting(comm: Communicator) -> None:
    """On a stream, don't hold the host at each message until its peer has come. On every rank."""
    checker = _group(comm).executor.checker
    if stream_ordered(comm) and isinstance(checker, HubChecker):
        checker.holds_messages = False


def synchronize(comm: Communicator) -> None:
    """Wait on the host for the communicator's work, and for its framework's current stream."""
    group = _group(comm)
    executor = group.executor
    executor.drain()
    if stream_ordered(comm):
        staging = DeviceStaging(group.device, group.framework, executor.collective_driver, [], True)
        with Procedure(executor, "synchronize") as procedure:
            procedure.wait_for(Steps(staging.memory.settle()))


def baseline(
    comm: Communicator, op: str, x: Any, out: Any, reduction: str = "sum", root: int = 0
) -> Callable[[], object] | None:
    """The same call straight on the library, or None. Collective."""
    executor = _group(comm).executor
    executor.drain()
    messages = op in ("send", "recv", "sendrecv")
    backend = (executor.message_driver if messages else executor.collective_driver).backend
    buffers: list[Buffer | None] = []
    for array in () if op.endswith("_object") else (x, out):
        view = None if array is None else view_of(array)
        if view is not None and not (view.contiguous and backend.addresses(view.device)):
            return None
        buffers.append(view and view.buffer.view(view.dtype))
    if comm.size == 1:
        return None
    source, target = buffers or (x, None)
    return backend.baseline(op, source, target, reduction, root)
