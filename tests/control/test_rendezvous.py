"""The meeting on one host, with threads for ranks and bare listeners for the hub."""

import contextlib
import math
import os
import random
import socket
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from anycomm import CommError, CommTimeoutError, PeerLostError
from anycomm._control import handshake, interfaces, meeting, network, protocol, rendezvous, sockets
from anycomm._control.client import Client
from anycomm._control.faults import spans
from anycomm._control.handshake import Credentials, RefusedError
from anycomm._control.meeting import Deadline
from anycomm._control.rendezvous_client import ServerAddress, wait_for_redirect
from anycomm._control.rendezvous_server import RendezvousServer
from anycomm.plugin import Launch


class Hub:
    def __init__(self):
        self.listeners, self.secrets, self.hub_id = [], [], uuid.uuid4().hex

    def open_session(self, sock, secret):
        self.secrets.append(secret)
        self.listeners.append(sock.dup())


class Job:
    def __init__(self, pool, size):
        self.pool, self.size, self.name, self.hub = pool, size, uuid.uuid4().hex, Hub()
        self.futures = []

    def start(self, rank, timeout=30, size=None):
        size = size or self.size
        launch = Launch("anycomm", rank, size, rank, size, None, self.name)
        self.futures.append(self.pool.submit(rendezvous.meet, launch, self.hub, timeout))
        return self.futures[-1]

    def connect(self):
        """A connection to the server, and its challenge."""
        limit = time.monotonic() + 30
        while time.monotonic() < limit:
            with contextlib.suppress(ConnectionRefusedError):
                client = Client(sockets.connect_locally(meeting.socket_name(self.name)))
                return client, client.expect(30)
            time.sleep(0.005)
        raise AssertionError("the server never opened")


@pytest.fixture
def job(monkeypatch):
    for name in ("ANYCOMM_TOKEN", "ANYCOMM_ADDR"):
        monkeypatch.delenv(name, raising=False)
    jobs = []
    with ThreadPoolExecutor(100) as pool:
        yield lambda size: jobs.append(Job(pool, size)) or jobs[-1]
    for done in jobs:
        for sock in done.hub.listeners + [f.result()[0] for f in done.futures if not f.exception()]:
            sock.close()


def assert_met(hub, futures):
    results = [future.result(30) for future in futures]
    (secret,), (listener,) = hub.secrets, hub.listeners
    assert listener.family == socket.AF_UNIX
    for sock, told, hub_id in results:
        assert hub_id == hub.hub_id
        assert (sock.getpeername(), told) == (listener.getsockname(), secret)


@pytest.mark.parametrize("size", [2, 70])
def test_ranks_get_the_hub_and_the_secret(job, size):
    one = job(size)
    assert_met(one.hub, [one.start(rank, math.inf) for rank in reversed(range(size))])


def test_jobs_on_one_host_stay_apart(job):
    jobs = job(2), job(2)
    for rank in (1, 0):
        for one in jobs:
            one.start(rank)
    for one in jobs:
        assert_met(one.hub, one.futures)
    assert jobs[0].hub.secrets != jobs[1].hub.secrets


@pytest.mark.parametrize("impatient", [0, 2])
def test_all_ranks_name_those_that_never_came(job, impatient):
    one = job(6)
    futures = [one.start(rank, 1 if rank == impatient else 60) for rank in (0, 2, 5)]
    for future in futures:
        with pytest.raises(CommTimeoutError, match="ranks 1, 3, 4 of 6 did not") as caught:
            future.result(30)
        assert caught.value.ranks == (1, 3, 4)


def test_an_absent_rank_0_is_named(job):
    error = job(2).start(1, 0.05).exception(30)
    assert (type(error), error.ranks) == (CommTimeoutError, (0,))


def test_a_rank_that_leaves_while_waiting_is_named_at_once(job):
    one = job(3)
    host = one.start(0, 600)
    client, challenge = one.connect()
    with client.sock:
        client.authenticate(Credentials(challenge["tag"], 3, b""), challenge, 2, "host", 30)
    error = host.exception(30)
    assert (type(error), error.ranks) == (PeerLostError, (2,))


def test_a_rank_that_comes_as_a_meeting_ends_waits_for_the_next(job):
    one = job(2)
    tag = network.digest(one.name)
    with network.listen_locally(meeting.socket_name(one.name)) as listener:
        listener.settimeout(30)
        guest, ending = one.start(1), Client(listener.accept()[0])
    with ending.sock:
        ending.send(handshake.challenge(Credentials(tag, 2, b"")))
        assert ending.expect(30)["t"] == "hello"
    assert_met(one.hub, [one.start(0), guest])


def test_strays_and_garbage_do_not_disturb_it(job):
    one = job(2)
    host = one.start(0)
    generator = random.Random(0)
    junk = [b"", b"\n", b"x" * 9000, b"hello 1 2 host proof\n", b"hello -1 x\n", b"timeout\n"]
    junk += [generator.randbytes(generator.randrange(99)) + b"\n" for _ in range(100)]
    junk += [protocol.encode({"t": kind, "rank": 1}) for kind in ("hello", "expired", "bye")]
    with contextlib.ExitStack() as stack:
        for data in junk + [b"\0\0"] * 100:  # more half-open connections than it keeps
            stack.enter_context(one.connect()[0].sock).sendall(data)
        assert_met(one.hub, [host, one.start(1)])


def test_a_second_rank_1_and_another_world_size_are_refused_and_the_job_goes_on(job):
    one = job(3)
    host, twins = one.start(0), [one.start(1), one.start(1)]
    with pytest.raises(CommError, match="its world has 4 ranks and rank 0's has 3"):
        one.start(2, size=4).result(30)
    with pytest.raises(CommError, match="same identity"):
        one.start(0).result(30)
    limit = time.monotonic() + 30
    while not any(twin.done() for twin in twins) and time.monotonic() < limit:
        time.sleep(0.01)
    refused, admitted = sorted(twins, key=lambda twin: not twin.done())
    assert "rank 1 is taken" in str(refused.exception(0))
    assert_met(one.hub, [host, admitted, one.start(2)])


def test_a_token_is_demanded_and_never_sent(job, monkeypatch):
    monkeypatch.setenv("ANYCOMM_TOKEN", "sesame")
    one = job(2)
    host = one.start(0)
    answers = []
    for key in (b"", b"sesame"):
        client, challenge = one.connect()
        with client.sock:
            credentials = Credentials(challenge["tag"], 2, key)
            try:
                client.authenticate(credentials, challenge, 1, meeting.this_host(), 30)
                answers.append(client.expect(30))
            except RefusedError as error:
                answers.append(str(error))
    assert "ANYCOMM_TOKEN differs" in answers[0]
    assert [answers[1][field] for field in ("t", "secret", "host")] == ["redirect", None, None]
    assert host.result(30)[1] == b"sesame"


def test_a_group_meets_through_its_own_gather(job):
    one, slots, barrier = job(3), [b""] * 3, threading.Barrier(3, timeout=30)

    def member(rank):
        def all_gather(data):
            slots[rank] = data
            barrier.wait()
            gathered = list(slots)
            barrier.wait()
            assert len(set(map(len, gathered))) == 1
            return gathered

        return rendezvous.meet_through(all_gather, rank, 3, one.hub, 30)

    one.futures = [one.pool.submit(member, rank) for rank in range(3)]
    assert_met(one.hub, one.futures)


def test_a_member_that_gathers_but_never_comes_has_its_host_named(job, monkeypatch):
    def all_gather(data):
        return [data, b"far-away/1".ljust(len(data))]

    monkeypatch.setattr(network, "listen", lambda *_: socket.create_server(("127.0.0.1", 0)))
    with pytest.raises(CommTimeoutError, match=r"(?s)rank 1 of 2.*hosts: rank 1 on far-away$"):
        rendezvous.meet_through(all_gather, 0, 2, job(2).hub, 0.1)


def test_a_stranger_on_the_port_is_told_nothing_and_blamed():
    with socket.create_server(("127.0.0.1", 0)) as stranger:
        port = stranger.getsockname()[1]
        with pytest.raises(CommTimeoutError, match=f"port 127.0.0.1:{port} is taken"):
            address = ServerAddress(uuid.uuid4().hex, ["127.0.0.1"], port)
            wait_for_redirect(address, Credentials("tag", 2, b""), 1, Deadline(1))
        with stranger.accept()[0] as sock, pytest.raises(ConnectionResetError):
            sock.recv(1)


def test_a_rank_does_not_follow_a_server_without_the_secret():
    ours, name = Credentials("tag", 2, b"sesame"), uuid.uuid4().hex
    with network.listen_locally(name) as listener, ThreadPoolExecutor() as pool:
        listener.settimeout(30)
        waiting = pool.submit(wait_for_redirect, ServerAddress(name, [], 0), ours, 1, Deadline(30))
        with listener.accept()[0] as sock:
            server = Client(sock)
            server.send(handshake.challenge(ours))
            server.send({"t": "welcome", "proof": server.expect(30)["proof"]})
            with pytest.raises(CommError, match="does not have the job's secret"):
                waiting.result(30)


def test_rank_0s_failure_fits_in_an_address_record():
    data = rendezvous._failure_record(CommError("no interface " + "é" * 2000))
    assert len(data) <= rendezvous._RECORD_BYTES
    with pytest.raises(CommError, match="on rank 0: no interface é") as caught:
        rendezvous.read_record(data.ljust(rendezvous._RECORD_BYTES))
    assert caught.value.ranks == (0,)
    with pytest.raises(CommError, match="one version of anycomm"):
        rendezvous.read_record(b"something else")


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as a second user")
def test_other_users_are_refused_in_both_directions():
    @contextlib.contextmanager
    def as_nobody():
        os.seteuid(65534)
        try:
            yield
        finally:
            os.seteuid(0)

    name = uuid.uuid4().hex
    with RendezvousServer(name, Credentials("tag", 2, b"")) as server:
        with as_nobody(), socket.socket(socket.AF_UNIX) as client:
            client.connect(f"\0{name}")
            os.seteuid(0)
            server.serve(5)
            assert client.recv(99) == b""
        with as_nobody(), pytest.raises(PermissionError):
            sockets.connect_locally(name)


def test_only_attached_subnets_are_tried(monkeypatch):
    own = {"lo": "127.0.0.1/8", "eth0": "10.1.0.2/24", "docker0": "172.17.0.1/16"}
    listed = [(name, interfaces.ipaddress.ip_interface(text)) for name, text in own.items()]
    monkeypatch.setattr(interfaces, "listed", lambda: listed)
    offered = ["127.0.0.2", "172.17.0.1", "10.2.0.1", "10.1.0.1", "fd00::1"]
    assert interfaces.neighbours(offered) == ["10.1.0.1"]
    assert interfaces.interface_of("10.1.0.2") == "eth0"
    monkeypatch.setenv("ANYCOMM_IFNAME", "ib0")
    with pytest.raises(CommError, match=r"'ib0'.*eth0 \(10.1.0.2\)"):
        interfaces.own_addresses()


def test_ranks_are_written_as_spans():
    assert spans([9, 0, 2, 3, 4]) == "0,2-4,9"
