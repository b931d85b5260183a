"""Connects this process to the other ranks of an `init` or an `adopt`."""

import contextlib
import os
import threading
from collections.abc import Iterator

from anycomm._control import rendezvous
from anycomm._control.client import join_hub
from anycomm._control.hub_lease import HubLease
from anycomm._core import clock
from anycomm._errors import CommTimeoutError
from anycomm._runtime.adoption import within
from anycomm._runtime.monitor import Job, current_hub_id, reap_hubs
from anycomm.plugin import Adoption, Launch
from anycomm.plugin._registry import registry

_turns = threading.Condition()
_waiting: list[tuple[str, object]] = []  # the job of each `init` that is meeting, oldest first


def join(found: Launch, adoption: Adoption | None, timeout: float) -> Job:
    """Collective. The ranks get a new session on their job's hub on rank 0's host."""
    rank, size = (adoption.rank, adoption.size) if adoption else (found.rank, found.size)
    if size == 1:
        return Job(rank, size, None, None)
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(reap_hubs)
        lease = HubLease(current_hub_id(), size, timeout) if rank == 0 else None
        with contextlib.closing(lease) if lease else contextlib.nullcontext():
            if adoption:
                met = rendezvous.meet_through(within(timeout, adoption), rank, size, lease, timeout)
            else:
                with _in_turn(found.job, timeout):
                    met = rendezvous.meet(found, lease, timeout)
            on_failure.enter_context(met.sock)
            registry()  # load the plugins while a new hub's interpreter starts
            control = join_hub(met.sock, met.secret, rank, size, timeout)
        on_failure.pop_all()
    job = Job(rank, size, control, met.hub_id)
    job.secret = met.secret
    return job


@contextlib.contextmanager
def _in_turn(job: str, timeout: float) -> Iterator[None]:
    """A job has one meeting at a time, so the inits of several threads pair in their order."""
    entry = job, object()

    def first() -> bool:
        return next(other for other in _waiting if other[0] == job) is entry

    try:
        with _turns:
            _waiting.append(entry)
            deadline = clock.now() + timeout
            while not _turns.wait_for(first, clock.LOOK_SECONDS):
                if clock.now() > deadline:
                    raise CommTimeoutError(f"init waited {timeout:g} s for another thread's init")
        yield
    finally:
        with _turns, contextlib.suppress(ValueError):
            _waiting.remove(entry)
            _turns.notify_all()


os.register_at_fork(after_in_child=_waiting.clear)  # a child has none of those threads
