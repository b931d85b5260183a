"""Connects this process to the other ranks of an `init` or an `adopt`."""

import contextlib

from anycomm._control import rendezvous
from anycomm._control.client import join_hub
from anycomm._control.hub_process import HubProcess
from anycomm._runtime.adoption import within
from anycomm._runtime.monitor import Job
from anycomm.plugin import Adoption, Launch
from anycomm.plugin._registry import registry


def join(found: Launch, adoption: Adoption | None, timeout: float) -> Job:
    rank, size = (adoption.rank, adoption.size) if adoption else (found.rank, found.size)
    if size == 1:
        return Job(rank, size, None, None)
    hubs: list[HubProcess] = []

    def start_hub(secret: bytes) -> HubProcess:
        hubs.append(HubProcess(secret, size, timeout))
        return hubs[0]

    try:
        with contextlib.ExitStack() as undo:
            if adoption:
                met = rendezvous.meet_through(
                    within(timeout, adoption), rank, size, start_hub, timeout
                )
            else:
                met = rendezvous.meet(found, start_hub, timeout)
            undo.enter_context(met.sock)
            registry()  # while the hub's interpreter starts
            control = join_hub(met.sock, met.secret, rank, size, timeout)
            undo.pop_all()
    except BaseException:
        for hub in hubs:
            hub.process.kill()
            hub.process.wait()
        raise
    finally:
        for hub in hubs:
            hub.let_go()
    return Job(rank, size, control, hubs[0] if hubs else None)
