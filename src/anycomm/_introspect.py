"""What the harness and the pipeline may know about a communicator beyond its public calls."""

from collections.abc import Callable
from typing import Any

from anycomm._arrays import view_of
from anycomm._lib.bootstrap import on_one_host
from anycomm._lib.communicator import Communicator
from anycomm._lib.spaces import DeviceSpace
from anycomm._lib.staging import Staging
from anycomm.plugin import Buffer


def last_path(comm: Communicator) -> str:
    """How the latest call ran: native, generic or staged."""
    return comm._engine.path


def one_host(comm: Communicator) -> bool:
    return on_one_host(comm._engine)


def stream_ordered(comm: Communicator) -> bool:
    return comm._engine.stream_ordered


def device_arrays(comm: Communicator) -> str:
    """The framework that allocates memory on the communicator's device."""
    return comm._engine.arrays or "numpy"


def post_without_meeting(comm: Communicator) -> None:
    """On a stream, don't hold the host at each message until its peer has come. On every rank."""
    engine = comm._engine
    engine.ledger.holds_messages &= not engine.stream_ordered


def synchronize(comm: Communicator) -> None:
    """Wait on the host for the communicator's work, and for its framework's current stream."""
    engine = comm._engine
    engine.ready()
    engine.drain()
    space = Staging(engine, engine.links[1], [], True).space
    if isinstance(space, DeviceSpace):
        engine.run([engine.aside("synchronize")], space.settle(), None, 0, None)


def baseline(
    comm: Communicator, op: str, x: Any, out: Any, reduction: str = "sum", root: int = 0
) -> Callable[[], object] | None:
    """The same call straight on the library, or None. Collective."""
    engine = comm._engine
    engine.ready()
    backend = engine.links[op not in ("send", "recv", "sendrecv")].backend
    buffers: list[Buffer | None] = []
    for array in () if op.endswith("_object") else (x, out):
        view = None if array is None else view_of(array)
        if view is not None and not (view.contiguous and backend.addresses(view.device)):
            return None
        buffers.append(view and view.buffer.view(view.dtype))
    if engine.size == 1:
        return None
    source, target = buffers or (x, None)
    return backend.baseline(op, source, target, reduction, root)
