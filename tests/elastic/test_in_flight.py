"""What becomes of receives that are unfinished when a group grows."""

import concurrent.futures
import time

import numpy as np
import pytest

import anycomm
import apart
from anycomm.plugin import BackendInfo, register
from harness.bench.fakes import Plain, Then
from launched import attempt

LENGTH = 3


class LateReceives(Plain):
    """The test's messages land long after their sends have finished."""

    def post(self, sends, recvs, stream):
        is_late = any(buffer.nbytes == 8 * LENGTH for buffer, _ in recvs)
        return Then(super().post(sends, recvs, stream), time.monotonic() + 0.7 * is_late)


def join(invitation, rank=None):
    register(BackendInfo("late", 1, lambda: LateReceives, one_host=True))
    return anycomm.connect(invitation, rank, backend="late", timeout=60)


def newcomer(invitation):
    return join(invitation).rank


def out():
    return np.zeros(LENGTH, int)


def posted(comm, peer, threads):
    return [comm.irecv(out(), peer).wait, comm.irecv(out(), peer).wait]


def on_a_thread(comm, peer, threads):
    first, second = comm.irecv(out(), peer), threads.submit(comm.recv, out(), peer)
    apart.until(comm._lifecycle.group.waiting, "the receive")
    return [first.wait, second.result]


def ahead_of_one_never_sent(comm, peer, threads):
    return [comm.irecv(out(), peer).wait for _ in range(3)]


def behind_one_never_sent(comm, peer, threads):
    both = comm.exchange(recvs=[(out(), peer), (out(), comm.rank)], async_op=True)
    return [both.wait, comm.irecv(out(), peer).wait]


def member(invitation, rank, name):
    comm, peer = join(invitation, rank), 1 - rank
    apart.mark("formed")
    apart.await_newcomer(comm)
    comm.barrier()
    with concurrent.futures.ThreadPoolExecutor(1) as threads:
        waits = globals()[name](comm, peer, threads)
        sends = [comm.isend(np.full(LENGTH, 10 * rank + index), peer) for index in (1, 2)]
        assert comm.rebuild(timeout=600).size == 3  # so a wait for the timeout fails the test
        assert [work.wait() for work in sends] == [None, None]
        return ["closed" if attempt(wait) else int(wait()[0]) - 10 * peer for wait in waits]


@pytest.mark.parametrize(
    ("receive", "expected"),
    [
        (posted, [1, 2]),
        (on_a_thread, [1, 2]),
        (ahead_of_one_never_sent, [1, 2, "closed"]),
        (behind_one_never_sent, ["closed", 2]),
    ],
)
def test_growing_finishes_the_receives_that_can_finish(receive, expected):
    with anycomm.invite(2) as invitation, apart.processes() as start:
        members = [start(member, invitation, rank, receive.__name__) for rank in range(2)]
        apart.await_mark("formed", start.folder)
        assert start(newcomer, invitation).value() == 2
        assert [each.value() for each in members] == [expected] * 2
        assert not any(each.output() for each in members)
