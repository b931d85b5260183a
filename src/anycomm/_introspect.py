"""What the harness and the pipeline may know about a communicator beyond its public calls."""

from collections.abc import Callable
from typing import Any

from anycomm._core.communicator import Communicator
from anycomm._core.procedure import Procedure
from anycomm._core.view import view_of
from anycomm._runtime.bootstrap import GroupBootstrap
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


def address(comm: Communicator) -> str:
    """The IP address at which the other ranks reach this one."""
    return GroupBootstrap(_group(comm)).address


def stream_ordered(comm: Communicator) -> bool:
    return _group(comm).executor.message_driver.stream_ordered


def supervised(comm: Communicator) -> bool:
    """Whether its backend brings its own stream marker, as the NCCL backends do."""
    streams = _group(comm).executor.message_driver.streams
    return streams is not None and streams.supervised


def device_arrays(comm: Communicator) -> str:
    """The framework that allocates memory on the communicator's device."""
    return _group(comm).framework or "numpy"


def message_channel(comm: Communicator) -> Communicator:
    """A communicator of the same ranks that is only for messages, at half the cost. Collective."""
    made = comm._split(0, None, None, 1)
    assert made is not None
    return made


def synchronize(comm: Communicator) -> None:
    """Wait on the host for the communicator's work, and for its framework's current stream."""
    executor = _group(comm).executor
    executor.drain()
    if streams := executor.collective_driver.streams:
        with Procedure(executor, "synchronize") as procedure:
            procedure.wait_for(streams.marker.mark(streams.adapter.current_stream(streams.device)))


def baseline(
    comm: Communicator, op: str, x: Any, out: Any, reduction: str = "sum", root: int = 0
) -> Callable[[], object] | None:
    """The same call straight on the library, or None. Collective."""
    group = _group(comm)
    executor = group.executor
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
    if not stream_ordered(comm):
        return backend.baseline(op, source, target, reduction, root)
    # It may start a communicator of the library's own, through its bootstrap.
    with group.begin("init") as procedure, procedure.in_library():
        return backend.baseline(op, source, target, reduction, root)
