"""A pipeline on simulated NCCL: what it costs, the groups that it launches, and its failures."""

import itertools
import os
import signal
import socket
import time

import numpy as np
import pytest

import anycomm
import launched
import ranks
import standin
from anycomm import _arrays, _introspect
from anycomm.pipeline import Stage, one_forward_one_backward
from gpu.cases import device, new_stream, values
from hosts import ADDRESSES, cluster
from launched import attempt
from pipeline.test_topologies import LATE_HEADER, OVERTAKING, follow, plan

SIZE = 4


class Recorder:
    """Stands in for a stage's channel, and notes the peers of each group's sends and receives."""

    def __init__(self, stage):
        self.groups, self._channel = [], stage._steps._channel
        stage._steps._channel = self

    def exchange(self, sends, recvs, **options):
        # An empty tensor never reaches NCCL, so one end may be past it before the other launches.
        self.groups.append([[peer for x, peer in side if x.size] for side in (sends, recvs)])
        return self._channel.exchange(sends, recvs, **options)


def match_in_pairs(groups):
    """Whether what two ranks have for each other is, group by group, the same at both ends.

    Only pairs are compared. A rank's next group may well meet one that a third rank's ties to its
    last, if its own part of that one was over.
    """

    def between(rank, peer):
        counts = [(sends.count(peer), recvs.count(peer)) for sends, recvs in groups[rank]]
        return [count for count in counts if any(count)]

    return all(
        between(a, b) == [count[::-1] for count in between(b, a)]
        for a, b in itertools.combinations(range(len(groups)), 2)
    )


def cost(comm):
    type(_arrays.adapter_named("cupy")).new_stream = None
    before = standin.count("communicators")
    with Stage(comm, arrays="cupy"):
        made = standin.count("communicators") - before
    return made, standin.count("communicators") - before


def topologies(comm, seeds=4):
    with Stage(comm, arrays="cupy") as stage:
        recorder = Recorder(stage)
        for steps in (LATE_HEADER, OVERTAKING, *(plan(seed, comm.size) for seed in range(seeds))):
            own = steps[comm.rank] if comm.rank < len(steps) else []
            follow(stage, own, 3, lambda x: device(x, x.dtype))
    return comm.all_gather_object(recorder.groups)


def both_ways(comm):
    peer = comm.rank ^ 1
    with Stage(comm, arrays="cupy") as stage:
        recorder = Recorder(stage)
        stage.queue_activation(device([comm.rank]), peer)
        stage.queue_gradient(np.zeros((2, 1)), peer)
        stage.expect_activation(peer)
        stage.expect_gradient(peer)
        with new_stream() as stream:  # a refused step loses nothing
            stream.begin_capture()
            with pytest.raises(RuntimeError, match="run_communication can't be captured"):
                stage.run_communication()
            stream.end_capture()
        stage.run_communication()
        stage.queue_gradient(device([7]), comm.rank)
        stage.expect_gradient(comm.rank)
        stage.run_communication()
        assert values(stage.activations[0]) == [peer]
        assert [values(x) for x in stage.gradients] == [[[0], [0]], [7]]
    return recorder.groups[0]


def both_ways_at_any_pace(comm):
    """A stage that pauses after each notice finds its peer's offer and answer waiting together."""
    peer, groups = comm.rank ^ 1, []
    for pauses in ((0.02, 0), (0, 0.02), (0.02, 0.02)):
        with Stage(comm, arrays="cupy") as stage:
            recorder, notices = Recorder(stage), stage._steps._notices

            def send_and_pause(*args, send=notices.send, pause=pauses[comm.rank % 2]):
                send(*args)
                time.sleep(pause)

            notices.send = send_and_pause
            if comm.rank % 2:
                stage.queue_gradient(device([comm.rank]), peer)
                stage.expect_activation(peer)
            else:
                stage.queue_activation(device([comm.rank]), peer)
                stage.expect_gradient(peer)
            stage.run_communication()
            groups.append(recorder.groups)
    return groups


def strangers(comm):
    """One stays silent and one gives a wrong secret, both ahead of the peers."""
    from anycomm.pipeline import _notices

    listen, listeners, socks = _notices.network.listen, [], []

    def listen_and_be_called(*args):
        listeners.append(listener := listen(*args))
        socks.extend(socket.create_connection(listener.getsockname()) for _ in range(2))
        socks[1].sendall(bytes(16) + (comm.size - 1).to_bytes(4))
        return listener

    _notices.network.listen = listen_and_be_called
    with Stage(comm, arrays="cupy") as stage:
        _notices.network.listen = listen
        outputs = one_forward_one_backward(stage, 2, lambda *_: device([1]), lambda *a: a[2])
        return comm.broadcast_object(len(outputs), comm.size - 1), listeners[0].fileno()


def cycle(comm):
    with Stage(comm, arrays="cupy") as stage:
        stage.expect_gradient((comm.rank + 1) % comm.size)
        comm.barrier()
        return attempt(stage.run_communication, timeout=60 if comm.rank else 0.5)


def early_close(comm):
    with Stage(comm, arrays="cupy") as stage:
        if comm.rank == 0:
            stage.queue_activation(device([1]), 2)
            return attempt(stage.run_communication)


def death(comm):
    with Stage(comm, arrays="cupy") as stage:
        if comm.rank == comm.size - 1:
            os.kill(os.getpid(), signal.SIGKILL)
        stage.expect_activation(comm.size - 1)
        return attempt(stage.run_communication)


def job():
    found = {}
    healthy = [cost, topologies, both_ways, both_ways_at_any_pace, strangers]
    for checks in (healthy, [cycle], [early_close], [death]):
        with anycomm.init("cupy-nccl", timeout=60) as comm:
            found |= {check.__name__: check(comm) for check in checks}
    return found, standin.take_faults()


@pytest.fixture(scope="module")
def found():
    outcomes = ranks.run(job, SIZE, env=standin.env(silent=True), deadline=200)
    assert [outcome.returned for outcome in outcomes] == [True] * (SIZE - 1) + [False]
    assert not any(outcome.value[1] for outcome in outcomes[:-1])
    return [outcome.value[0] for outcome in outcomes[:-1]]


def test_a_stage_takes_one_communicator_and_no_stream(found):
    assert [f["cost"] for f in found] == [(1, 0)] * len(found)


def test_the_groups_of_each_pair_match(found):
    assert match_in_pairs(found[0]["topologies"])
    assert not match_in_pairs([[[[1], [1]]], [[[], [0]], [[0], []]]])


def many_topologies():
    with anycomm.init("cupy-nccl", timeout=100) as comm:
        return topologies(comm, 100), standin.take_faults()


@pytest.mark.slow
def test_the_groups_of_eight_stages_match():
    for groups, faults in ranks.values(many_topologies, 8, env=standin.env(), deadline=550):
        assert match_in_pairs(groups) and not faults


def test_a_pairs_transfers_both_ways_are_one_group(found):
    for rank, f in enumerate(found):
        assert rank ^ 1 in f["both_ways"][0] and rank ^ 1 in f["both_ways"][1]


def test_crossing_transfers_are_one_group_whichever_stage_is_slow(found):
    for rank, f in enumerate(found):
        assert f["both_ways_at_any_pace"] == [[[[rank ^ 1], [rank ^ 1]]]] * 3


def test_only_peers_are_admitted_and_only_at_the_start(found):
    assert [f["strangers"] for f in found] == [(2, -1)] * len(found)


def test_a_timeout_shows_who_waits_for_whom(found):
    for kind, _, text in (f["cycle"] for f in found):
        assert kind == "CommTimeoutError"
        assert "in run_communication(gradient, src=1) at launched.py" in text
        assert "cycle, rank 0 -> rank 1 -> rank 2 -> rank 3 -> rank 0" in text


def test_a_peer_that_has_closed_is_named(found):
    assert found[0]["early_close"][:2] == ("PeerLostError", [2])


def test_a_dead_peer_is_named(found):
    assert [f["death"][:2] for f in found] == [("PeerLostError", [SIZE - 1])] * len(found)


def across_hosts():
    """The stand-in's NCCL can't cross hosts, so MPI is taken for a stream-ordered backend."""
    _introspect.stream_ordered = lambda comm: True
    with anycomm.init("mpi", timeout=60) as comm, Stage(comm, arrays="numpy") as stage:
        stage.queue_activation(np.array([comm.rank]), 1 - comm.rank)
        stage.expect_activation(1 - comm.rank)
        stage.run_communication()
        return stage.activations[0].item(), stage._steps._notices._socks[
            1 - comm.rank
        ].getpeername()[0]


def test_stages_on_two_hosts_reach_each_other():
    with cluster() as hosts:
        found = launched.values(hosts.mpirun([0, 1]), across_hosts)
    assert found == [[1, ADDRESSES[1]], [0, ADDRESSES[0]]]
