"""Meeting and rebuilding between hosts, and between Ray's actors."""

import os
import signal
import socket
from pathlib import Path

import numpy as np
import pytest

import anycomm
import apart
from hosts import ADDRESSES, CABLE, NAMES, PORT, cluster
from launched import attempt

pytestmark = pytest.mark.slow

TOKEN = {"ANYCOMM_TOKEN": "the cluster's secret"}
PLACES = [0, 1, 0, 1]


def works(comm):
    total = comm.all_reduce(np.ones(1 << 19))  # in two levels, where a host has several ranks
    assert (total == comm.size).all()
    return comm.previous_ranks, comm.all_gather_object(socket.gethostname())


def member(backend, rank, how):
    if how == "init":
        comm = anycomm.init(backend, timeout=8 if os.environ.get("CUT") else 60)
    else:
        comm = anycomm.connect(f"{NAMES[0]}:{PORT}", rank, 4, backend=backend, timeout=60)
    works(comm)
    comm.barrier()
    apart.mark(f"up{rank}")
    while not attempt(works, comm):
        pass
    try:
        comm = comm.rebuild(timeout=60)
    except anycomm.CommError as error:
        return type(error).__name__, str(error)
    seen = [works(comm)]
    apart.mark("rebuilt")
    return seen + [works(comm.rebuild(min_size=3)) for _ in range(how == "connect")]


def newcomer():
    return works(anycomm.connect(f"{NAMES[0]}:{PORT}", timeout=90))


def start_all(start, hosts, backend, how, **extra):
    job = {"WORLD_SIZE": "4", "MASTER_ADDR": NAMES[0], "MASTER_PORT": str(PORT), **extra}
    members = [
        start(member, backend, rank, how, env={**job, "RANK": str(rank)}, within=hosts.on(host))
        for rank, host in enumerate(PLACES)
    ]
    for rank in range(4):
        apart.await_mark(f"up{rank}", start.folder)
    return members


@pytest.mark.parametrize("lost", [0, 1], ids=["the hub's host", "the other host"])
@pytest.mark.parametrize(
    ("backend", "how"),
    [("torch-gloo", "init"), ("torch-gloo", "connect"), ("paddle-gloo", "connect")],
)
def test_one_hosts_ranks_are_killed_and_a_newcomer_comes_from_there(backend, how, lost):
    with cluster() as hosts, apart.processes(TOKEN) as start:
        members = start_all(start, hosts, backend, how)
        for victim in members[lost::2]:
            os.kill(victim.pid, signal.SIGKILL)
        kept = NAMES[1 - lost]
        expected = [((1 - lost, 3 - lost), [kept] * 2)]
        if how == "connect":
            apart.await_mark("rebuilt", start.folder)
            expected.append(((0, 1, None), [kept, kept, NAMES[lost]]))
            assert start(newcomer, within=hosts.on(lost)).value() == expected[1]
        assert [each.value() for each in members[1 - lost :: 2]] == [expected] * 2


def test_after_a_cut_only_the_hubs_side_goes_on():
    with cluster() as hosts, apart.processes(TOKEN) as start:
        members = start_all(start, hosts, "torch-gloo", "init", CUT="1")
        hosts.shell(1, f"ip link set {CABLE} down")
        assert [each.value() for each in members[::2]] == [[((0, 2), [NAMES[0]] * 2)]] * 2
        for kind, text in (each.value() for each in members[1::2]):
            assert kind == "PeerLostError" and "only the hub can say who is in" in text
            assert f"ranks 0, 2 on {NAMES[0]}" in text


def inviter(host):
    with anycomm.invite(2, host=host) as invitation:
        Path(os.environ["ANYCOMM_TEST_FOLDER"], "invitation").write_text(str(invitation))
        apart.mark("invited")
        apart.await_mark("over")


def guest(rank, backend=None):
    text = Path(os.environ["ANYCOMM_TEST_FOLDER"], "invitation").read_text()
    try:
        comm = anycomm.connect(text, rank, backend=backend, timeout=60)
    except anycomm.CommError as error:
        return str(error)
    result = comm.backend, works(comm)[1]
    apart.mark("formed")
    apart.await_mark("refused")
    return result


@pytest.mark.parametrize("host", [NAMES[0], ADDRESSES[0]])
def test_an_invitation_reaches_other_hosts(host):
    with cluster() as hosts, apart.processes() as start:
        owner = start(inviter, host, within=hosts.on(0))
        apart.await_mark("invited", start.folder)
        apart.mark("refused", start.folder)
        guests = [start(guest, rank, within=hosts.on(1 - rank)) for rank in range(2)]
        assert [each.value() for each in guests] == [("torch-gloo", [NAMES[1], NAMES[0]])] * 2
        apart.mark("over", start.folder)
        owner.value()


@pytest.mark.parametrize(("host", "words"), [(None, "no host="), (NAMES[0], "reaches one host")])
def test_a_newcomer_that_cannot_reach_the_group_is_told_why(host, words):
    with cluster() as hosts, apart.processes() as start:
        owner = start(inviter, host, within=hosts.on(0))
        apart.await_mark("invited", start.folder)
        guests = [start(guest, rank, within=hosts.on(0)) for rank in range(2)]
        apart.await_mark("formed", start.folder)
        assert words in start(guest, None, within=hosts.on(1)).value()
        for name in ("refused", "over"):
            apart.mark(name, start.folder)
        assert [each.value() for each in (*guests, owner)] == [*[("shm", [NAMES[0]] * 2)] * 2, None]


def with_ray():
    import ray

    @ray.remote(num_cpus=0)
    class Actor:
        def join(self, invitation, rank=None):
            self.comm = anycomm.connect(invitation, rank, timeout=60)

        def rebuild(self, min_size):
            self.comm = self.comm.rebuild(min_size=min_size)

        def total(self, value):
            return self.comm.previous_ranks, int(self.comm.all_reduce(np.array(value)))

    ray.init(
        "local",
        num_cpus=1,
        include_dashboard=False,
        object_store_memory=100 << 20,
        _temp_dir=f"{os.environ['ANYCOMM_TEST_FOLDER']}/r",
    )
    try:
        with anycomm.invite(3) as invitation:
            actors = [Actor.remote() for _ in range(4)]
            ray.get([actor.join.remote(invitation, rank) for rank, actor in enumerate(actors[:3])])
            totals = ray.get([actor.total.remote(1) for actor in actors[:3]])
            ray.kill(actors.pop(0))
            rebuilds = [actor.rebuild.remote(3) for actor in actors[:2]]
            ray.get([*rebuilds, actors[2].join.remote(invitation)])
            return totals + ray.get([actor.total.remote(2) for actor in actors])
    finally:
        ray.shutdown()


def test_ray_actors_form_a_group_and_replace_one_that_is_killed():
    """Ray listens on every interface and looks for a route out, so it gets a host of its own."""
    with cluster() as hosts, apart.processes({"RAY_USAGE_STATS_ENABLED": "0"}) as start:
        totals = start(with_ray, within=hosts.on(0)).value(200)
    assert totals == [((0, 1, 2), 3)] * 3 + [((1, 2, None), 6)] * 3
