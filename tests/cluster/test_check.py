"""A mismatch between hosts, with default settings, is raised at that call on every rank."""

import sys
import time

import numpy as np
import pytest

import anycomm
import launched
import ranks
from hosts import cluster
from launched import attempt

LARGE = 1 << 18
ODD = 3


def zeros(count, dtype="float32"):
    return np.zeros(count, dtype)


def after_a_pause(comm, odd):
    """The ranks that come first can already see that they differ, but not who is in the wrong."""
    time.sleep(0 if comm.rank in (ODD, 0) else 0.8)
    comm.all_reduce(zeros(5 if odd else 4))


MISMATCHES = {
    "longer": lambda comm, odd: comm.all_reduce(zeros(LARGE if odd else 4)),
    "shorter": lambda comm, odd: comm.all_gather(zeros(4 if odd else LARGE)),
    "both large": lambda comm, odd: comm.broadcast(zeros(LARGE + odd)),
    "both carried": lambda comm, odd: comm.all_reduce(zeros(3000 if odd else 2000)),
    "dtype": lambda comm, odd: comm.all_gather(zeros(4, "int32" if odd else "float32")),
    "root": lambda comm, odd: comm.gather(zeros(4), int(odd)),
    "operation": lambda comm, odd: comm.barrier() if odd else comm.all_gather_object("text"),
    "empty": lambda comm, odd: comm.reduce(zeros(0 if odd else 4)),
    "async": lambda comm, odd: comm.all_reduce(zeros(LARGE + odd), async_op=True).wait(),
    "late": after_a_pause,
}


def start(backend):
    """The ZeroMQ example fails if it is ever given a receive of another length than the send."""
    if backend == "zmq":
        sys.path.append(str(ranks.TESTS.parent / "plugins" / "example"))
        import anycomm_zmq

        anycomm.plugin.register(anycomm_zmq)
    return anycomm.init(backend, timeout=90)


def wrong_receive(comm, sent, expected):
    out = np.ones(expected, np.float32)
    if comm.rank == ODD:
        error = attempt(comm.recv, out, 0)
    else:
        error = comm.rank == 0 and attempt(comm.send, zeros(sent), ODD)
        error = error or attempt(comm.barrier)
    return [error, bool(out.all())]


def disagree(backend, kinds):
    seen = {}
    for kind in kinds:
        comm = start(backend)
        if kind in MISMATCHES:
            seen[kind] = attempt(MISMATCHES[kind], comm, comm.rank == ODD)
        else:
            seen[kind] = wrong_receive(comm, *map(int, kind.split(">")))
        comm.close()
    return seen


def hold(backend, places, kinds, switch="1"):
    with cluster(max(places) + 1) as hosts:
        env = {"ANYCOMM_TWO_LEVEL": switch}
        with launched.start(hosts.job(backend, places), disagree, backend, kinds, env=env) as job:
            seen = job.values(400)
    assert len(seen) == len(places)
    for own in seen:
        for kind in kinds:
            if kind in MISMATCHES:
                assert own[kind][:2] == ["MismatchError", [ODD]], own[kind]
                assert "call 1 differs" in own[kind][2] and "invalid" not in own[kind][2]
            else:
                (name, culprits, text), untouched = own[kind]
                assert (name, culprits, untouched) == ("MismatchError", [0, ODD], True), text


EVERY_KIND = [*MISMATCHES, "4>8", f"{LARGE}>4", f"4>{LARGE}", f"{LARGE + 1}>{LARGE}", "0>4"]


@pytest.mark.parametrize("backend", ["mpi", "zmq"])
def test_one_rank_differs(backend):
    hold(backend, [0, 0, 1, 1], ["longer", "both large", "both carried", "late", f"{LARGE}>4"])


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["mpi", "torch-gloo", "paddle-gloo", "zmq"])
@pytest.mark.parametrize(
    ("places", "switch"), [([0, 0, 0, 1, 1], "1"), ([0, 1, 2, 1, 0], "1"), ([0, 0, 0, 1, 1], "0")]
)
def test_every_kind_of_difference(backend, places, switch):
    hold(backend, places, EVERY_KIND, switch)


def many_in_flight(backend):
    """Bodies follow their slots in order, whichever receive is waited for first."""
    counts = [0, 1, 256, 257, 16_384, 16_385, 3, LARGE, 2] * 3
    with start(backend) as comm:
        peer = 1 - comm.rank
        outs = [zeros(count) for count in counts]
        works = [comm.irecv(out, peer) for out in outs]
        comm.barrier()
        works += [comm.isend(zeros(count) + at, peer) for at, count in enumerate(counts)]
        for work in reversed(works):
            work.wait()
        return all((out == at).all() for at, out in enumerate(outs))


@pytest.mark.parametrize(
    "backend", ["mpi", "zmq", pytest.param("torch-gloo", marks=pytest.mark.slow)]
)
def test_messages_keep_their_order(backend):
    with cluster() as hosts:
        assert launched.values(hosts.job(backend, [0, 1]), many_in_flight, backend) == [True, True]
