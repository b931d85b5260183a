"""An entrance under floods and nonsense, and the hub's decisions in any order of events."""

import contextlib
import os
import socket
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import anycomm
import apart
from anycomm._control import address, entrance, handshake, membership, protocol, server
from anycomm._control.client import Client, join_hub
from anycomm._control.hub_lease import HubLease

fuzz = settings(max_examples=150, deadline=None, derandomize=True, database=None)


class Door:
    """An invitation, and connections to it that are made by hand."""

    def __init__(self, stack, size):
        self.stack, self.size = stack, size
        self.invitation = stack.enter_context(anycomm.invite(size))
        self.where = address.parse(str(self.invitation), None)

    def dial(self, port=None):
        sock = socket.create_connection(("127.0.0.1", port or self.where.port), 20)
        return self.stack.enter_context(sock)

    def prove(self):
        client, credentials = Client(self.dial()), handshake.entrance_credentials(self.where.secret)
        client.authenticate(credentials, client.await_challenge(credentials, 20), 0, "", 20)
        return client

    def enter(self, rank):
        client = self.prove()
        client.send({"t": "enter", "rank": rank, "size": None, "link_timeout": 9, "process": None})
        return client

    def follow(self, client, formed):
        sock = self.dial(formed["place"])
        return join_hub(sock, self.where.secret, formed["rank"], formed["size"], 20, formed["tag"])

    def found(self):
        waiting = [self.enter(rank) for rank in range(self.size)]
        return [self.follow(client, client.expect(20)) for client in waiting]


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


def is_closed(sock):
    sock.settimeout(20)
    with contextlib.suppress(ConnectionResetError):
        while sock.recv(4096):
            pass
    return True


def member(invitation, rank):
    with anycomm.connect(invitation, rank, timeout=60) as comm:
        return comm.all_gather_object(rank)


def hub_descriptors():
    hubs = [
        pid
        for file in Path("/proc/self/task").glob("*/children")
        for pid in file.read_text().split()
        if b"hub_server" in Path(f"/proc/{pid}/cmdline").read_bytes()
    ]
    return max(len(os.listdir(f"/proc/{pid}/fd")) for pid in hubs)


def test_silent_strangers_are_bounded_and_keep_nobody_out(stack):
    door = Door(stack, 2)
    strangers = [door.dial() for _ in range(400)]
    assert all(map(is_closed, strangers[: -server.SPARE_CONNECTIONS - 2]))
    assert hub_descriptors() < server.SPARE_CONNECTIONS + 20
    with apart.processes() as start:
        members = [start(member, door.invitation, rank) for rank in range(2)]
        assert [each.value() for each in members] == [[0, 1]] * 2


def test_those_that_have_the_secret_are_bounded_too(stack):
    door = Door(stack, 2)
    waiting = [door.enter(None) for _ in range(entrance.MOST_NEWCOMERS + 2)]
    with pytest.raises(handshake.RefusedError, match="258 processes are waiting already"):
        door.prove()
    waiting[0].send({"t": "expired"})
    assert "it has not formed" in waiting[0].expect(20)["text"]
    door.prove()


def test_with_no_token_a_port_admits_nobody(stack):
    with address.listening("127.0.0.1", 0, b"") as listeners:
        lease = stack.enter_context(contextlib.closing(HubLease(None, 2, 20)))
        lease.open_entrance(listeners, b"", "rank 0")
        sock = stack.enter_context(socket.create_connection(listeners[0].getsockname()))
    client, credentials = Client(sock), handshake.entrance_credentials(b"")
    with pytest.raises(handshake.RefusedError, match="the group has none"):
        client.authenticate(credentials, client.await_challenge(credentials, 20), 0, "", 20)


def test_a_process_does_not_trust_an_entrance_without_the_secret(stack):
    impostor = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
    impostor.settimeout(60)
    with apart.processes() as start:
        victim = start(member, f"{'0' * 32}@127.0.0.1:{impostor.getsockname()[1]}", 1)
        client = Client(stack.enter_context(impostor.accept()[0]))
        client.send(handshake.challenge(handshake.entrance_credentials(b"")))
        assert "0" * 32 not in str(client.expect(20))
        client.send({"t": "welcome", "proof": "0" * 64})
        assert victim.wait() == 1 and "can't be trusted" in victim.output()


scalars = st.none() | st.booleans() | st.integers(-2, 4) | st.integers() | st.floats() | st.text()
KINDS = [protocol.Hello, membership.Enter, membership.Ready, protocol.Expired, membership.Rebuild]
KINDS += [
    membership.Terms,
    membership.Resign,
    membership.Absent,
    membership.OpenEntrance,
    protocol.Bye,
]


def of_kind(kind):
    fields = dict.fromkeys(kind.__annotations__, scalars)
    return st.fixed_dictionaries({**fields, "t": st.just(kind.__annotations__["t"].__args__[0])})


almost_right = st.fixed_dictionaries(
    {
        "t": st.just("enter"),
        "rank": st.none() | st.integers(),
        "size": st.none() | st.integers(),
        "link_timeout": st.floats(),
        "process": st.none() | st.integers(),
    }
)
messages = st.sampled_from(KINDS).flatmap(of_kind) | almost_right
frames = st.binary(max_size=40) | messages.map(protocol.encode)


def test_no_bytes_at_the_entrance_disturb_the_group(stack):
    door = Door(stack, 2)
    members = door.found()

    @fuzz
    @given(st.booleans(), st.lists(frames, min_size=1, max_size=4))
    def check(has_the_secret, parts):
        with door.prove().sock if has_the_secret else door.dial() as sock:
            with contextlib.suppress(OSError):
                sock.sendall(b"".join(parts))
                sock.shutdown(socket.SHUT_WR)
            assert is_closed(sock)
        for each in members:
            each.send({"t": "rebuild", "min_size": 1, "broken": False})
        assert [answer(each)["t"] for each in members] == ["unchanged"] * 2

    check()


@fuzz
@given(
    st.text() | st.from_regex(r"([0-9a-f]{30,33}@)?[\[\]a-z0-9:.@ ]{0,12}:\d{0,6}", fullmatch=True)
)
def test_any_text_gives_an_address_or_an_error(text):
    with contextlib.suppress(address.AddressError):
        found = address.parse(text, None if "@" in text else "token")
        assert 0 < found.port < 65536 and found.host and found.secret
        assert address.parse(str(found), "token")[:2] == found[:2]


def answer(client, kinds=("formed", "unchanged", "failed", "left_out", "ping")):
    while (message := client.expect(20))["t"] not in kinds:
        pass
    return message


def settle(clients):
    """The hub's answers so far. A ping on each connection, twice over, flushes them."""
    answers = {}
    for _ in range(2):
        for rank, client in clients.items():
            client.send({"t": "ping"})
            while (message := answer(client))["t"] != "ping":
                answers[rank] = message
    return answers


@settings(fuzz, max_examples=60)
@given(
    st.integers(1, 5),
    st.lists(st.tuples(st.sampled_from(["vote", "vote", "expire", "die"]), st.integers(0, 4))),
)
def test_only_a_majority_of_the_living_goes_on_and_only_one(keeper, size, events):
    with contextlib.ExitStack() as stack:
        door = Door(stack, size)
        living, voters = dict(enumerate(door.found())), set()
        for event, rank in events:
            if rank not in living:
                continue
            expired = event == "expire" and rank in voters
            if event == "die":
                living.pop(rank).leave()
                voters.discard(rank)
            elif event == "vote":
                living[rank].send({"t": "rebuild", "min_size": 1, "broken": True})
                voters.add(rank)
            else:
                living[rank].send({"t": "expired"})
            if voters and (voters == living.keys() or (expired and 2 * len(voters) > len(living))):
                answers = {rank: answer(client) for rank, client in living.items()}
                formed = [(answers[rank]["rank"], answers[rank]["size"]) for rank in sorted(voters)]
                assert formed == [(rank, len(voters)) for rank in range(len(voters))]
                assert all(answers[rank]["t"] == "left_out" for rank in living.keys() - voters)
                for rank in living.keys() - voters:  # who can't make a second group
                    living[rank].send({"t": "rebuild", "min_size": 1, "broken": True})
                    living[rank].send({"t": "expired"})
                    assert living[rank].receive(0.01) is None
                return
            answers = {rank: message["t"] for rank, message in settle(living).items()}
            assert answers == ({rank: "failed"} if expired else {})
            voters -= answers.keys()


@pytest.fixture(scope="module")
def keeper():
    """Keeps one hub running for all the examples."""
    with anycomm.invite(1):
        yield
