"""Connects this process to the other ranks of an `init` or an `adopt`."""

import contextlib

from anycomm._control import rendezvous
from anycomm._control.client import join_hub
from anycomm._control.hub_lease import HubLease
from anycomm._runtime.adoption import within
from anycomm._runtime.monitor import Job, current_hub_id, reap_hubs
from anycomm.plugin import Adoption, Launch
from anycomm.plugin._registry import registry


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
                met = rendezvous.meet(found, lease, timeout)
            on_failure.enter_context(met.sock)
            registry()  # load the plugins while a new hub's interpreter starts
            control = join_hub(met.sock, met.secret, rank, size, timeout)
        on_failure.pop_all()
    return Job(rank, size, control, met.hub_id)
