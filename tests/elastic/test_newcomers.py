"""Processes that `connect` with no rank, and that a `rebuild` admits."""

import threading
import time

import numpy as np
import pytest

import anycomm
import apart
import ranks
from anycomm._runtime import startup
from launched import attempt, free_port

BACKENDS = ["shm", *(pytest.param(name, marks=pytest.mark.slow) for name in ranks.CPU_BACKENDS[2:])]


def founder(address, rank, size, backend):
    comm = anycomm.connect(address, rank, size, backend=backend, timeout=60)
    error = attempt(comm.rebuild, min_size=size + 1, timeout=0.1)
    assert error[0] == "CommTimeoutError" and f"{size} of the {size + 1} ranks" in error[2]
    comm.barrier()  # it is as good as before
    apart.mark("formed")
    apart.await_mark("refused")
    if rank == 0:
        apart.die()
    attempt(comm.barrier)
    comm = comm.rebuild(min_size=2)
    seen = [(comm.previous_ranks, comm.local_rank)]
    apart.mark("grown")
    return seen + grow(comm)


def grow(comm):
    """As a program does that rebuilds at every step, with messages in flight."""
    old, sent, got = comm, np.full(1 << 18, comm.rank), np.empty(1 << 18, int)
    while comm is old:
        works = [comm.isend(sent, 1 - comm.rank), comm.irecv(got, 1 - comm.rank)]
        comm = comm.rebuild()
        assert works[0].wait() is None and (works[1].wait() == 1 - old.rank).all()
        time.sleep(0.002)
    return [(comm.previous_ranks, comm.local_rank, comm.all_gather_object(comm.backend))]


def newcomer(address, first):
    comm = anycomm.connect(address, timeout=60)
    if first:
        return [(comm.previous_ranks, comm.local_rank), *grow(comm)]
    return [(comm.previous_ranks, comm.local_rank, comm.all_gather_object(comm.backend))]


def unwelcome(address, seconds):
    errors = [
        attempt(anycomm.connect, address, **each)
        for each in ({"check": True}, {"timeout": seconds})
    ]
    apart.mark("refused")
    return errors


@pytest.mark.parametrize("backend", BACKENDS)
def test_newcomers_follow_the_members_even_after_rank_0_has_died(backend):
    address = f"127.0.0.1:{free_port()}"
    with apart.processes() as start:
        first, second = (start(founder, address, rank, 2, backend) for rank in range(2))
        apart.await_mark("formed", start.folder)
        mismatch, timeout = start(unwelcome, address, 0.3 if backend == "shm" else 20).value()
        assert mismatch[0] == "MismatchError" and "check=True" in mismatch[2]
        assert timeout[0] == "CommTimeoutError" and "no member called rebuild" in timeout[2]
        assert first.wait() == -9
        third = start(newcomer, address, True)
        apart.await_mark("grown", start.folder)
        fourth = start(newcomer, address, False)
        grown, names = (0, 1, None), [backend] * 3
        assert second.value() == [((1, None), 1), (grown, 1, names)]
        assert third.value() == [((1, None), 0), (grown, 0, names)]
        assert fourth.value() == [(grown, 2, names)]


def serving_on_a_thread(invitation, rank):
    comm, errors = anycomm.connect(invitation, rank, timeout=60), []
    server = threading.Thread(target=lambda: errors.append(attempt(comm.recv_object, 1 - rank)))
    server.start()
    apart.until(comm._lifecycle.group.waiting, "the receive")
    size = comm.rebuild(min_size=3).size
    server.join()
    return size, errors[0] is not None


def test_growing_ends_another_threads_wait():
    with anycomm.invite(2) as invitation, apart.processes() as start:
        members = [start(serving_on_a_thread, invitation, rank) for rank in range(2)]
        assert start(attempt_to_join, invitation).value() is None
        assert [each.value() for each in members] == [(3, True)] * 2


def host_of_one(invitation, how):
    comm, checker = anycomm.connect(invitation, 0, timeout=60), startup._checker
    if how == "fails the member":
        startup._checker = lambda group, *rest: checker(group, *rest) if group.size == 1 else 1 / 0
    apart.mark("formed")
    apart.await_newcomer(comm)
    comm = comm.rebuild()
    apart.mark("rebuilt")
    apart.await_newcomer(comm)
    return comm.previous_ranks


def failing_newcomer(invitation, how):
    if how != "fails the member":
        startup._checker = lambda *_: apart.die() if how == "dies" else 1 / 0
    return attempt(anycomm.connect, invitation, timeout=60)


@pytest.mark.parametrize("how", ["dies", "raises", "fails the member"])
def test_a_newcomer_that_cannot_start_costs_the_group_nothing(how):
    with anycomm.invite(1) as invitation, apart.processes() as start:
        host, failing = (start(each, invitation, how) for each in (host_of_one, failing_newcomer))
        assert failing.wait() == -9 if how == "dies" else "ZeroDivisionError" in failing.value()[2]
        apart.await_mark("rebuilt", start.folder)
        assert "the group ended" in start(attempt_to_join, invitation).value()[2]
        assert host.value() == (0,)


def attempt_to_join(invitation):
    return attempt(anycomm.connect, invitation, timeout=60)
