"""The control connection, against a real hub on loopback."""

import contextlib
import json
import resource
import socket
import uuid
from concurrent.futures import ThreadPoolExecutor
from typing import get_args

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from anycomm import CommError
from anycomm._control import handshake, hub_lease, membership, protocol, sockets
from anycomm._control.client import Client, join_hub
from anycomm._control.hub_lease import HubLease
from anycomm._control.session import Lane

SECRET = b"the job's secret"
fuzz = settings(max_examples=400, deadline=None, derandomize=True, database=None)


class Job:
    def __init__(self, size, hub_id=None, secret=SECRET):
        self.size, self.stack = size, contextlib.ExitStack()
        self.hub = HubLease(hub_id, size, 60)
        with socket.create_server(("127.0.0.1", 0), backlog=size + 16) as listener:
            self.hub.open_session(listener, secret)
            self.address = listener.getsockname()

    def connect(self):
        return self.stack.enter_context(socket.create_connection(self.address, timeout=20))

    def join(self, rank, secret=SECRET):
        return join_hub(self.connect(), secret, rank, self.size, 60)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.stack.close()
        self.hub.close()
        if self.hub.process is None:
            return
        try:
            assert self.hub.process.wait(20) == 0
        finally:
            self.hub.process.kill()


def expect(control):
    return next(filter(None, (control.receive(1) for _ in range(60))))


def gather(controls):
    for rank, control in enumerate(controls):
        control.send({"t": "gather", "group": 0, "value": str(rank)})
    replies = [expect(control) for control in controls]
    return [[reply["values"][at] for at in reply["index"]] for reply in replies]


def is_turned_away(sock, data):
    with contextlib.suppress(ConnectionError):
        sock.sendall(data)
        heard = b"".join(iter(lambda: sock.recv(4096), b""))  # ends only if the hub hangs up
        return b"welcome" not in heard
    return True


def test_strangers_are_turned_away_and_the_job_goes_on():
    with Job(2) as job:
        first = job.join(0)
        with pytest.raises(CommError, match="ANYCOMM_TOKEN"):
            job.join(1, b"another secret")
        for rank in (0, 2, -1):
            with pytest.raises(CommError, match="turned away"):
                job.join(rank)
        for data in (
            b"GET / HTTP/1.1\r\n\r\n",
            b"\0\0\0\3\xff\xfe\xfd",
            (1 << 30).to_bytes(4, "big") + b"x" * 1000,
            protocol.encode({"t": "fault", "fault": ["lost", [0], "forged", False]}),
            protocol.encode({"t": "hello", "rank": 1, "proof": "\ud800"}),
            protocol.encode(
                {"t": "hello", "rank": 1, "size": 2, "host": "", "nonce": "", "proof": "\ud800"}
            ),
        ):
            assert is_turned_away(job.connect(), data)
        job.connect()  # says nothing
        assert gather([first, job.join(1)]) == [["0", "1"]] * 2
        with pytest.raises(ConnectionRefusedError):
            job.connect()


def test_a_rank_does_not_trust_a_hub_without_the_secret():
    ours, theirs = socket.socketpair()
    guess = handshake.Credentials(handshake.HUB_TAG, 2, b"guess")
    with ours, theirs, ThreadPoolExecutor() as pool:
        joining, hub = pool.submit(join_hub, ours, SECRET, 1, 2, 20), Client(theirs)
        hub.send(handshake.challenge(guess))
        proof = handshake._proof(guess, "server", hub.expect(20)["nonce"])
        hub.send({"t": "welcome", "proof": proof})
        with pytest.raises(CommError, match="turned away"):
            joining.result(20)


def test_a_proof_holds_for_one_server_one_challenge_and_one_rank():
    ours = handshake.Credentials("ours", 3, SECRET)
    challenge = handshake.challenge(ours)
    hello = handshake.hello(ours, challenge, 1, "")
    handshake.check_welcome(ours, hello, handshake.welcome(ours, challenge, hello, ()))
    for replay in (
        (ours._replace(tag="theirs"), challenge, hello),
        (ours, handshake.challenge(ours), hello),
        (ours, challenge, {**hello, "rank": 2}),
    ):
        with pytest.raises(handshake.RefusedError, match="ANYCOMM_TOKEN"):
            handshake.welcome(*replay, ())
    assert "job's secret" not in repr(ours)


WAIT = {"group": 0, "name": "recv", "number": 0, "text": "recv()"}
TIMEOUT = {"t": "timeout", "group": 0, "wait": WAIT, "seconds": 1}


@pytest.mark.parametrize(
    "change",
    [
        {"t": "log"},
        {"group": True},
        {"seconds": "1"},
        {"wait": {**WAIT, "peers": [0, None]}},
        {"wait": {}},
        {"wait": {**WAIT, "peers": 1}},
    ],
)
def test_a_wrong_field_is_named(change):
    assert protocol.parse(TIMEOUT, protocol.Timeout) is TIMEOUT
    with pytest.raises(protocol.WireError, match=f"{next(iter(change))!r} of a Timeout"):
        protocol.parse({**TIMEOUT, **change}, protocol.Timeout)


@pytest.mark.parametrize(
    "data",
    [
        (protocol.RANK_LIMIT + 1).to_bytes(4, "big"),
        protocol.encode({"t": "log", "group": 0, "lane": 99}),
        protocol.encode({"t": "fault", "fault": ["lost", "all", "text", False]}),
        protocol.encode({"t": "welcome", "proof": ""}),
    ],
)
def test_a_rank_that_breaks_the_protocol_is_named(data):
    with Job(2) as job:
        good, bad = job.join(0), job.join(1)
        bad.sock.sendall(data)
        kind, at_fault, text, _ = expect(good)["fault"]
        assert (kind, at_fault) == ("lost", [1]) and "protocol" in text


def test_sessions_on_one_hub_have_their_own_secrets_ranks_and_faults():
    with Job(2) as first, Job(3, first.hub.hub_id, b"other") as second:
        assert second.hub.process is None
        with pytest.raises(CommError, match="turned away"):
            second.join(0)
        pair, trio = [first.join(r) for r in range(2)], [second.join(r, b"other") for r in range(3)]
        pair[1].sock.close()
        assert expect(pair[0])["fault"][:2] == ["lost", [1]]
        assert gather(trio) == [["0", "1", "2"]] * 3


def test_a_session_that_the_hub_cannot_diagnose_ends_alone():
    with Job(2) as first, Job(2, first.hub.hub_id) as second:
        good, bad = [[job.join(rank) for rank in range(2)] for job in (first, second)]
        bad[0].send({"t": "differs", "group": 0, "lane": -1, "number": 0})
        bad[0].send({"t": "answer", "query": expect(bad[0])["query"]})
        with pytest.raises(ConnectionError):
            expect(bad[0])
        assert gather(good) == [["0", "1"]] * 2


def test_a_bad_lease_is_closed_and_the_hub_goes_on():
    request = {"t": "session", "size": 2, "secret": "", "link_timeout": 2}  # with no listener
    with Job(2) as job:
        for data in (b"GET / HTTP/1.1", protocol.encode({"t": "bye"}), protocol.encode(request)):
            with sockets.connect_locally(hub_lease.socket_name(job.hub.hub_id)) as sock:
                sock.settimeout(20)
                assert is_turned_away(sock, data)
        assert gather([job.join(0), job.join(1)]) == [["0", "1"]] * 2


def test_a_lease_that_ends_before_rank_0_joins_is_its_loss():
    with Job(2) as job:
        control = job.join(1)
        job.hub.close()
        assert expect(control)["fault"][:3] == ["lost", [0], "rank 0 ended during init"]


def test_ranks_that_need_a_hub_at_once_start_one():
    hub_id = uuid.uuid4().hex
    with ThreadPoolExecutor(8) as pool, contextlib.ExitStack() as stack:
        jobs = list(pool.map(lambda _: Job(2, hub_id), range(8)))
        for job in sorted(jobs, key=lambda job: job.hub.process is None):
            stack.enter_context(job)
        assert sum(job.hub.process is not None for job in jobs) == 1
        assert {job.hub.hub_id for job in jobs} == {hub_id}


def test_it_holds_1024_ranks():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2048), hard))
    with Job(1024) as job:
        controls = [job.join(rank) for rank in range(1024)]
        assert gather(controls) == [list(map(str, range(1024)))] * 1024
        controls.pop(700).sock.close()
        assert all(expect(control)["fault"][1] == [700] for control in controls)


values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=8),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=3)
    ),
    max_leaves=6,
)
messages = st.dictionaries(st.text(max_size=3), values, max_size=3).map(lambda d: {**d, "t": "x"})
bodies = st.binary(max_size=40) | values.map(lambda value: json.dumps(value).encode())
frames = st.one_of(
    st.binary(max_size=12),
    messages.map(protocol.encode),
    (bodies | st.just(b"[" * 3000)).map(lambda body: len(body).to_bytes(4, "big") + body),
)


def decode(data, step):
    decoder = protocol.Decoder(4096)
    for start in range(0, len(data), step):
        yield from decoder.feed(data[start : start + step])
        assert len(decoder._data) <= 4 + decoder.limit


@fuzz
@given(st.lists(frames, max_size=5), st.integers(1, 50))
def test_any_bytes_give_messages_or_a_wire_error(parts, step):
    with contextlib.suppress(protocol.WireError):
        for message in decode(b"".join(parts), step):
            assert isinstance(message["t"], str)


NAMED = [*vars(protocol).values(), *vars(membership).values()]
KINDS = [kind for kind in NAMED if hasattr(kind, "__required_keys__")]


@fuzz
@given(st.sampled_from(KINDS), st.data())
def test_any_fields_give_a_typed_message_or_a_wire_error(kind, data):
    message = data.draw(
        st.fixed_dictionaries({}, optional=dict.fromkeys(kind.__annotations__, values))
    )
    if tags := get_args(kind.__annotations__.get("t")):
        message["t"] = tags[0]
    with contextlib.suppress(protocol.WireError):
        assert kind.__required_keys__ <= protocol.parse(message, kind).keys()


@settings(fuzz, max_examples=100)
@given(st.lists(messages, max_size=4), st.integers(1, 50))
def test_messages_survive_any_splitting(sent, step):
    assert list(decode(b"".join(map(protocol.encode, sent)), step)) == sent


@fuzz
@given(st.integers(2, 4), st.none() | st.integers(0, 29), st.randoms(use_true_random=False))
def test_a_lane_finds_the_first_difference_in_any_order_of_arrival(size, wrong, random):
    logs = {rank: [bytes([at] * 8) for at in range(30)] for rank in range(size)}
    if wrong is not None:
        logs[random.randrange(size)][wrong:] = [b"\xff" * 8] * (30 - wrong)
    lane = Lane(list(logs))
    while logs:
        rank, count = random.choice(list(logs)), random.randint(1, 12)
        lane.add(rank, b"".join(logs[rank][:count]))
        del logs[rank][:count]
        logs = {rank: log for rank, log in logs.items() if log}
        assert lane.verified <= min(lane.counts.values())
    assert (lane.differs, lane.verified) == (wrong, 30 if wrong is None else wrong)
