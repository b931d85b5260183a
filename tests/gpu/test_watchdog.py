"""A failure frees a program that anycomm's Python can't reach, and one that is inside NCCL."""

import contextlib
import ctypes
import os
import signal
import socket
import threading

import numpy as np
import pytest

import anycomm
import ranks
import standin
from anycomm._control import protocol
from anycomm._control.alarm import Alarm
from anycomm._control.client import Client
from anycomm._control.faults import Fault
from gpu.cases import connected, device, eventually, values

LARGE = 1 << 15  # elements: the stand-in has another algorithm for so many


def behind_a_kernel(wait):
    def stall(comm, ready, **options):
        comm.all_reduce(device([1]), **options)
        ready()
        wait(hold_gil=True)

    return stall


def with_a_full_queue(comm, ready, **options):
    x = device([1])
    when_blocked(ready)
    for _ in range(2000):
        comm.all_reduce(x, **options)


def connecting(comm, ready, **options):
    when_blocked(ready)
    comm.all_reduce(device(np.ones(LARGE)), **options)


def when_blocked(action):
    def watch():
        eventually(lambda: standin.count("waiting"))
        action()

    threading.Thread(target=watch, daemon=True).start()


STALLS = {
    "its own wait": behind_a_kernel(standin.synchronize),
    "the context's lock": behind_a_kernel(standin.first_launch),
    "a full launch queue": with_a_full_queue,
    "a new algorithm": connecting,
}


def stalled(where, peer, left=0):
    """Rank 1 dies once rank 0 is stalled, or is absent. Rank 0 gives its error."""
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    with pytest.raises(anycomm.CommError) as caught, connected() as comm:
        pid = comm.send_object(os.getpid(), 0) if comm.rank else comm.recv_object(1)
        comm.barrier()
        if comm.rank == 1:
            signal.sigwait([signal.SIGUSR1])
            os._exit(0)
        if peer == "dies":
            # Through PyDLL, so that the GIL is not given up between this and the wait.
            STALLS[where](comm, lambda: ctypes.PyDLL(None).kill(pid, signal.SIGKILL))
        else:
            STALLS[where](comm, lambda: None, timeout=0.3)
        comm.barrier()
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signal.SIGUSR1)
    eventually(lambda: standin.count("communicators") == left)
    assert values(device([5])) == [5] and not standin.take_faults()
    return type(caught.value).__name__, caught.value.ranks


def survivor(*args, **options):
    outcome, _ = ranks.run(stalled, 2, *args, env=standin.env(silent=True, **options), deadline=60)
    assert outcome.status == 0
    return outcome.value


@pytest.mark.parametrize("where", STALLS)
def test_a_dead_peer_is_named_to_a_rank_that_is_stalled_in(where):
    assert survivor(where, "dies") == ("PeerLostError", (1,))


@pytest.mark.slow
@pytest.mark.parametrize("where", STALLS)
def test_the_deadline_reaches_a_rank_that_is_stalled_in(where):
    assert survivor(where, "absent") == ("CommTimeoutError", (1,))


def test_a_connection_that_nothing_wakes_is_left_behind():
    assert survivor("a new algorithm", "dies", 1, misses_revoke=True) == ("PeerLostError", (1,))


@pytest.mark.slow
def test_an_nccl_that_cannot_revoke_is_aborted():
    assert survivor("its own wait", "dies", nccl_version=22707) == ("PeerLostError", (1,))


def hold_the_gil_past_a_deadline():
    with connected() as comm, standin.slow_device():
        comm.barrier()
        x = comm.all_reduce(device([1]), timeout=2)
        standin.library().standin_set_lag(0)
        standin.synchronize(hold_gil=True)
        ctypes.PyDLL(None).sleep(7)
        return values(comm.all_reduce(x))


@pytest.mark.slow
def test_a_call_that_finished_unseen_has_met_its_deadline():
    assert ranks.values(hold_the_gil_past_a_deadline, 2, env=standin.env()) == [[4], [4]]


def die_in_init():
    from anycomm_nccl.backend import NcclBackend

    def leave(self, bootstrap):
        bootstrap.all_gather(b"")
        os._exit(0)

    if ranks.my_rank() == 1:
        NcclBackend._connect = leave
    with pytest.raises(anycomm.PeerLostError) as caught:
        anycomm.init("cupy-nccl", timeout=60)
    return caught.value.ranks


def test_a_rank_that_dies_while_nccl_starts_is_named():
    outcome, _ = ranks.run(die_in_init, 2, env=standin.env(silent=True), deadline=60)
    assert (outcome.value, outcome.status) == ((1,), 0)


def non_blocking():
    with connected() as comm:
        work = comm.all_gather(device([comm.rank]), async_op=True)
        return values(comm.all_reduce(device([1]))), values(work.wait()), standin.take_faults()


def test_nccl_may_be_made_non_blocking():
    env = standin.env() | {"NCCL_COMM_BLOCKING": "0"}
    assert ranks.values(non_blocking, 2, env=env) == [([2], [[0], [1]], [])] * 2


@pytest.fixture
def hub_and_client():
    hub, sock = socket.socketpair()
    with hub, sock:
        client = Client(sock)
        client.leaves_unread = True
        yield hub, client


def notice(ranks, text=""):
    return protocol.encode(protocol.FaultNotice(t="fault", fault=Fault("lost", ranks, text)))


@pytest.mark.parametrize(
    ("sent", "concerns"),
    [
        (b"", False),
        (notice([12]), True),
        (notice([0, 1, 3]), True),
        (notice([]), True),
        (notice([1, 2]), False),
        (notice([1]) + protocol.encode({"t": "ping"}) + notice([3]), True),
        (notice([1], notice([3])[4:].decode()), False),
        (notice([125]).partition(b"5]")[0], False),
    ],
    ids=repr,
)
def test_an_alarm_sees_the_faults_of_its_own_ranks(hub_and_client, sent, concerns):
    hub, client = hub_and_client
    hub.sendall(sent)
    assert Alarm(client.sock.fileno(), [3, 12], 200).fault_unread() is concerns


def test_a_fault_stays_in_sight_until_the_monitor_has_acted_on_it(hub_and_client):
    hub, client = hub_and_client
    alarm = Alarm(client.sock.fileno(), [1], 2)
    hub.sendall(protocol.encode({"t": "ping"}) + notice([1]))
    assert [client.receive(5)["t"] for _ in range(2)] == ["ping", "fault"]
    assert alarm.fault_unread()
    assert client.receive(0) is None and not alarm.fault_unread()
    hub.close()
    assert alarm.fault_unread()
