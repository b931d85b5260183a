"""The hub's work and the errors' text with thousands of simulated ranks. Nothing here is timed."""

import base64
import random
import socket
import sys
import time
import zlib
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ranks
from anycomm import CommError
from anycomm._control import protocol, session
from anycomm._control.event_loop import EventLoop
from anycomm._control.faults import Fault, name_ranks, spans, with_hosts
from anycomm._runtime.health import GroupHealth
from anycomm._runtime.monitor import Job, jobs

BENCHMARK = Path(__file__).parents[2] / "benchmarks" / "scale.py"
BARRIER = {"group": 0, "name": "barrier", "number": 0, "text": "call 1 barrier() at train.py:40"}


class Hub:
    """A session whose messages are recorded, and whose timers run when the test says."""

    def __init__(self, size):
        self.size, self.sent, self.timers = size, [], []
        self.session = session.Session(size, self._send, lambda _, run: self.timers.append(run))
        self.receive = self.session.receive
        for rank in range(size):
            self.session.joined(rank)

    def _send(self, ranks, message):
        self.sent.append((set(ranks), message))

    def tick(self):
        due, self.timers = self.timers, []
        for action in due:
            action()

    def faults(self):
        return [(ranks, message["fault"]) for ranks, message in self.sent if "fault" in message]

    def time_out(self, rank, wait):
        self.receive(rank, {"t": "timeout", "group": 0, "wait": wait, "seconds": 600})

    def answer(self, rank, wait):
        state = {"last": f"call {rank % 97} all_gather(float32[4]) at train.py:3", "wait": wait}
        counts = {"0": wait["number"] + 1 if wait and "peers" not in wait else 0}
        self.receive(
            rank, {"t": "answer", "query": 0, "process": "pid 1", "counts": counts, **state}
        )

    def verdict(self):
        while self.timers:
            self.tick()
        return self.faults()[0][1]


def stall(size, wait_of, silent=()):
    hub = Hub(size)
    for rank in range(size):
        if wait := wait_of(rank):
            hub.time_out(rank, wait)
    for rank in set(range(size)).difference(silent):
        hub.answer(rank, wait_of(rank))
    return hub.verdict()


def receiving(*peers):
    text = f"recv(float32[8], src={peers[0]}) at train.py:71"
    return {"group": 0, "name": "recv", "number": 0, "text": text, "peers": list(peers)}


def scattered(size):
    return set(random.Random(0).sample(range(1, size), size // 3))


def absent(size):
    late = scattered(size)
    return stall(size, lambda rank: None if rank in late else BARRIER, sorted(late)[::2]), late


def all_arrived(size):
    return stall(size, lambda rank: BARRIER), range(1, size)


def behind_a_barrier(size):
    """Rank 0 waits for half of the ranks, which all wait for the other half."""
    waits = [receiving(*range(1, size, 2)), *(BARRIER if r % 2 else None for r in range(1, size))]
    return stall(size, waits.__getitem__), range(size)


def staircase(size):
    """Each rank is one call behind the one before."""
    return stall(size, lambda rank: {**BARRIER, "number": size - rank}), range(1, size)


def chain(size):
    return stall(size, lambda r: receiving(r + 1) if r + 1 < size else None), range(1, size)


def cycle(size):
    return stall(size, lambda rank: receiving((rank + 1) % size)), range(size)


def mismatch(size):
    hub, odd = Hub(size), scattered(size)
    signatures = [rank if rank in odd else size for rank in range(size)]
    for rank, signature in enumerate(signatures):
        packed = base64.b64encode(signature.to_bytes(8)).decode()
        hub.receive(rank, {"t": "log", "group": 0, "lane": -1, "signatures": packed})
    for rank, signature in enumerate(signatures):
        call = {"call": f"all_reduce(float32[{signature}], op=sum) at train.py:52", "refusal": None}
        hub.receive(
            rank, {"t": "answer", "query": 0, "early": False, "signature": signature, **call}
        )
    return hub.verdict(), odd


def deaths(size):
    hub, gone = Hub(size), scattered(size)
    for rank in gone:
        hub.receive(rank, {"t": "status", "last": f"call {rank} barrier()", "process": "pid 1"})
        hub.session.left(rank, "died")
    return hub.verdict(), gone


FAILURES = [absent, all_arrived, behind_a_barrier, staircase, chain, cycle, mismatch, deaths]


def error_on_a_child(fault, size):
    """What a call raises on an irregular child, where the error has the most to add."""
    job = Job(0, size, None, None)
    jobs.remove(job)
    job.hosts = [f"node{rank // 8:04}.rack.cluster.example/0/boot" for rank in range(size)]
    members = [rank for rank in range(size) if rank % 7 != 3 and rank % 11 != 5]
    group = GroupHealth(job, 0, 1, members, 600)
    group.set_fault(fault)
    text = "all_reduce(bfloat16[4096, 4096], op=sum) at model.py:1234"
    call = SimpleNamespace(name="all_reduce", lane=-1, number=123456, describe=lambda _: text)
    return group.error(call), members


@pytest.mark.parametrize("failure", FAILURES)
def test_an_error_fits_a_screen_and_still_has_every_rank(failure):
    fault, at_fault = failure(4096)
    assert sorted(fault.ranks) == sorted(at_fault)
    error, members = error_on_a_child(fault, 4096)
    assert {members[rank] for rank in error.ranks} == set(at_fault) & set(members)
    lines = f"anycomm.{type(error).__name__}: {error}".splitlines()
    assert sum(-(-len(line) // 100) for line in lines) <= 24
    assert sum(line.startswith("  hosts: ") for line in lines) == 1


def steps(function, *args):
    """How many lines of Python it runs."""
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        function(*args)
    finally:
        sys.settrace(before)
    return count


@pytest.mark.parametrize("failure", FAILURES)
def test_the_hubs_steps_grow_as_the_ranks_do(failure):
    assert steps(failure, 512) < 4.5 * steps(failure, 128)


def test_the_end_of_a_long_chain_and_its_host_are_shown():
    text = str(error_on_a_child(chain(1024)[0], 1024)[0])
    assert "rank 1023 busy outside anycomm" in text
    assert "hosts: ranks 1016-1023 on node0127." in text


def test_the_commonest_call_and_an_odd_one_are_shown():
    fault, odd = mismatch(1024)
    assert "more all_reduce(float32[1024]" in fault.text
    assert f"rank {min(odd)} all_reduce(float32[{min(odd)}]" in fault.text


def test_when_every_rank_raises_each_hears_of_few_and_every_group_of_one():
    hub, pairs = Hub(1024), [[rank, rank + 1] for rank in range(0, 1024, 2)]

    def open_group(pair):
        hub.receive(pair[0], {"t": "open", "id": 1 + pair[0], "members": pair})

    for pair in pairs[:-1]:
        open_group(pair)
    for rank in range(1024):
        hub.receive(rank, {"t": "fault", "fault": ["remote", [rank], f"rank {rank} raised", False]})
    open_group(pairs[-1])
    assert sum(len(told) for told, _ in hub.faults()) <= (session.MOST_BROADCASTS + 1) * 1024
    broken = {fault.ranks[0] // 2 for told, fault in hub.faults() if fault.ranks[0] ^ 1 in told}
    assert len(broken) == len(pairs)


def test_the_hub_waits_while_a_large_jobs_answers_keep_coming():
    hub = Hub(4096)
    hub.time_out(0, BARRIER)
    for rank in range(4095):
        hub.answer(rank, BARRIER)
        if rank % 600 == 0:
            hub.tick()
    assert hub.verdict().ranks == [4095]


def test_a_small_job_gets_no_longer_for_trickling_answers():
    hub = Hub(8)
    hub.time_out(0, BARRIER)
    for rank in range(2):
        hub.answer(rank, BARRIER)
        hub.tick()
    assert hub.faults()[0][1].ranks == list(range(2, 8))


def test_what_came_while_the_loop_was_busy_is_read_before_a_timer():
    loop, order = EventLoop(), []
    ours, theirs = socket.socketpair()

    def read():
        order.append(ours.recv(16))
        if order == [b"work"]:
            loop.later(0.001, lambda: order.append("timer"))
            theirs.send(b"answer")
            time.sleep(0.005)

    with ours, theirs:
        loop.watch(ours, read)
        theirs.send(b"work")
        while "timer" not in order:
            loop.turn(1)
    loop.close()
    assert order == [b"work", b"answer", "timer"]


def test_only_large_messages_that_are_no_faults_are_compressed():
    everyone = list(range(4096))
    gathered = {"t": "gathered", "group": 0, "values": [""], "index": [0] * 4096}
    frame = protocol.encode(gathered, compress=True)
    assert len(frame) < 200 and list(protocol.Decoder(1 << 14).feed(frame)) == [gathered]
    for message in ({"t": "fault", "fault": Fault("lost", everyone, "")}, {"t": "ping"}):
        assert protocol.encode(message, compress=True) == protocol.encode(message)


@pytest.mark.parametrize(
    "body", [zlib.compress(b'{"t":"x"}' + b" " * 512), zlib.compress(b'{"t":"x"}')[:-2], b"{}"]
)
def test_a_compressed_message_must_be_whole_and_within_the_limit(body):
    with pytest.raises(protocol.WireError):
        list(protocol.Decoder(512).feed((1 << 31 | len(body)).to_bytes(4) + body))


@pytest.mark.parametrize(
    ("some", "text"),
    [
        ([3], "rank 3"),
        ([5, 0, 2, 3, 4, 8, 9], "ranks 0, 2-5, 8, 9"),
        (range(0, 4096, 8), "ranks 0, 8, ..., 4088"),
        ([1, *range(1000, 2000, 2)], "ranks 1, 1000, 1002, 1004, 1006, 1008, 1010 and 494 more"),
    ],
)
def test_ranks_are_named(some, text):
    assert name_ranks(some) == text


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(st.sets(st.integers(0, 60) | st.integers(0, 10**6), min_size=1))
def test_a_name_is_short_and_spans_are_complete(some):
    assert len(name_ranks(some)) <= 64
    ends = [[int(end) for end in span.split("-")] for span in spans(some).split(",")]
    assert [rank for span in ends for rank in range(span[0], span[-1] + 1)] == sorted(some)


@pytest.mark.parametrize(
    ("hosts", "added"),
    [
        (["a/1", "a/1", "a/1"], ""),
        (["a/1", "b/1", "b/1"], "\n  hosts: ranks 1, 2 on b"),
        (["a/1", "a/2", "x\ny/1"], "\n  hosts: rank 1 on a; rank 2 on 'x\\ny'"),
        (["a/1", "b/1"], "\n  hosts: rank 1 on b"),
    ],
)
def test_the_known_hosts_are_added_once_if_there_are_several(hosts, added):
    error = CommError("it failed", [1, 2])
    for _ in range(2):
        assert str(with_hosts(error, error.ranks, dict(enumerate(hosts)))) == f"it failed{added}"


@pytest.mark.slow
def test_a_real_hub_starts_and_diagnoses_4096_simulated_ranks():
    """The benchmark stops at a wrong diagnosis. Its status also judges times, so is not used."""
    done = ranks.command([sys.executable, BENCHMARK, "--rounds", 1], deadline=550)
    assert "each rank was sent" in done.stdout, done.stderr
