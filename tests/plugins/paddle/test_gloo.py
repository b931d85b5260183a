"""What is particular to paddle-gloo. The conformance suite covers the calls' meaning."""

import gc
import itertools
import mmap
import os
import signal
import socket
import struct
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import anycomm
import ranks
from anycomm import _introspect
from anycomm._dtypes import numpy_dtype

BACKEND = "paddle-gloo"
NATIVE = ("int8", "uint8", "int32", "int64", "bfloat16", "float32", "float64")
FOLDS = {"sum": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum}


def tcp_sockets():
    """(is listening, local IP in the kernel's hexadecimal) for each of this process's."""
    from anycomm_paddle._sockets import open_sockets

    inodes = {str(descriptor.inode) for descriptor in open_sockets()}
    text = "".join(file.read_text() for file in Path("/proc/net").glob("tcp*"))
    rows = [row for row in map(str.split, text.splitlines()) if row[9] in inodes]
    return [(row[3] == "0A", row[1].split(":")[0]) for row in rows]


def wrong_reductions(comm):
    wrong, results = [], []
    for dtype, op in itertools.product([*NATIVE, "uint32", "uint64", "float16", "int16"], FOLDS):
        native = dtype in NATIVE or (dtype in ("uint32", "uint64") and op in ("sum", "prod"))
        random, kind = np.random.default_rng(1), numpy_dtype(dtype)
        if "int" in dtype:
            inputs = random.integers(0, 256, (comm.size, 67 * kind.itemsize), "uint8").view(kind)
            expected, slack = FOLDS[op].reduce(inputs, dtype=kind), 0
        else:
            inputs = (random.uniform(1, 2, (comm.size, 67)) * (-1) ** (op != "sum")).astype(kind)
            expected = FOLDS[op].reduce(inputs.astype(float))
            slack = {"bfloat16": 2**-8, "float16": 2**-11}.get(dtype, 2**-23) * comm.size
        x = inputs[comm.rank].copy()
        results.append(comm.all_reduce(x, op, out=np.empty_like(x)))
        on_root = comm.reduce(x, op, 1, out=np.empty_like(x) if comm.rank == 1 else None)
        for got in (results[-1], on_root) if comm.rank == 1 else results[-1:]:
            if not (
                np.allclose(got.astype(float), expected, slack, 0)
                if slack
                else (got == expected).all()
            ):
                wrong.append((dtype, op, "values"))
        if (_introspect.last_path(comm) == "native") != native:
            wrong.append((dtype, op, "path"))
        if x.tobytes() != inputs[comm.rank].tobytes():
            wrong.append((dtype, op, "input changed"))
    return wrong, b"".join(result.tobytes() for result in results)


def from_read_only_memory(comm):
    """A write to these inputs is a segmentation fault."""
    x = np.frombuffer(mmap.mmap(-1, 4096, prot=mmap.PROT_READ), "int32")[: comm.size]
    root = comm.rank == 0
    calls = [
        lambda: comm.broadcast(x if root else np.ones_like(x)),
        lambda: comm.all_gather(x),
        lambda: comm.gather(x),
        lambda: comm.scatter(x if root else None, out=np.ones((), "int32")),
        lambda: comm.reduce(x, out=np.ones_like(x) if root else None),
    ]
    return [(not np.any(call()), _introspect.last_path(comm)) for call in calls]


def messages(comm):
    """Unequal numbers of messages between pairs, with collectives between them."""
    rank, size, got = comm.rank, comm.size, []
    if rank == 0:
        comm.send(np.array([7]), 1)
    elif rank == 1:
        assert comm.recv(np.zeros(1, int), 0) == 7
    got.append(comm.all_gather(np.array(rank)).tolist())
    others = [peer for peer in range(size) if peer != rank]
    sends = [(np.full(300_000, 10 * rank + peer, "int16"), peer) for peer in others]
    arrived = comm.exchange(sends, [(np.empty(300_000, "int16"), peer) for peer in others])
    got.append(all((x == 10 * peer + rank).all() for x, peer in zip(arrived, others, strict=True)))
    got.append(comm.all_reduce(np.array(1)).item())
    return got


def baselines(comm):
    rank, size, found = comm.rank, comm.size, {}

    def run(op, x, out, root=0):
        call = _introspect.baseline(comm, op, x, out, "sum", root)
        if call is not None:
            call()
            found[op] = np.ravel(x if out is None else out).tolist()

    def mine():
        return np.array([rank + 1], "float32")

    def rows():
        return np.arange(size, dtype="float32").reshape(size, 1)

    run("barrier", None, None)
    run("all_gather", mine(), rows())
    run("gather", mine(), rows() if rank == 0 else None)
    run("scatter", rows() if rank == 0 else None, mine())
    run("sendrecv", mine(), mine())
    run("all_to_all", rows(), rows())
    run("broadcast", mine(), None, size - 1)
    run("all_reduce", mine(), mine())
    run("reduce", mine(), mine() if rank == size - 1 else None, size - 1)
    for op in ("all_gather_object", "broadcast_object", "gather_object"):
        run(op, "text", None, 1)
    assert _introspect.baseline(comm, "all_reduce", np.ones(1, "int16"), None) is None
    return found


def stranger_is_turned_away():
    from anycomm_paddle import _store

    def string(text):
        return struct.pack("N", len(text)) + text

    with socket.create_connection(_store.serve("127.0.0.1")[:2], timeout=30) as link:
        link.sendall(struct.pack("i", 3) + string(b"/" + b"0" * 32) + string(b"name 2 1"))
        return link.recv(1) == b""


def usage():
    gc.collect()
    time.sleep(0.2)  # the store's threads end just after their meetings
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
    return len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd")), resident


def growth(comm, rounds):
    def churn(count):
        for turn in range(count):
            with comm.split(0, key=comm.rank * (-1) ** turn) as group:
                assert group.all_reduce(np.array(1)) == comm.size
                ring = [(np.zeros(1), (group.rank + way) % group.size) for way in (1, -1)]
                group.exchange(ring[:1], ring[1:])

    churn(4)
    before = usage()
    churn(rounds)
    return [after - start for start, after in zip(before, usage(), strict=True)]


def job():
    def on_terminate(number, frame):
        terminated.append(number)

    terminated, found = [], {}
    del os.environ["OMP_NUM_THREADS"]
    environment = dict(os.environ)
    signal.signal(signal.SIGTERM, on_terminate)
    with anycomm.init(BACKEND, timeout=100) as world:
        for size in (3, 4, 5):
            if group := world.split(0 if world.rank < size else None):
                with group:
                    found[f"messages {size}"] = messages(group)
        if three := world.split(0 if world.rank < 3 else None):
            with three:
                for check in (wrong_reductions, from_read_only_memory, baselines):
                    found[check.__name__] = check(three)
                found["growth"] = growth(three, 20)
        found["sockets"] = tcp_sockets()
    signal.raise_signal(signal.SIGTERM)
    found["untouched"] = environment == dict(os.environ), terminated == [signal.SIGTERM]
    found["stranger"] = stranger_is_turned_away()
    return found


@pytest.fixture(scope="module")
def outcomes():
    outcomes = ranks.run(job, 5, deadline=300)
    logs = "\n".join(o.output for o in outcomes)
    assert all(o.returned and o.status == 0 for o in outcomes), logs
    return outcomes


@pytest.fixture
def found(outcomes):
    return lambda key: [o.value[key] for o in outcomes if key in o.value]


@pytest.mark.parametrize("size", [3, 4, 5])
def test_messages_leave_collectives_working(found, size):
    assert found(f"messages {size}") == [[list(range(size)), True, size]] * size


def test_reductions_are_native_where_right_and_equal_on_all_ranks(found):
    wrong, bits = zip(*found("wrong_reductions"), strict=True)
    assert wrong == ([], [], [])
    assert len(set(bits)) == 1


def test_inputs_are_never_written(found):
    assert found("from_read_only_memory") == [[(True, "native")] * 5] * 3


def test_baselines_are_working_calls(found):
    for rank, calls in enumerate(found("baselines")):
        assert calls["all_gather"] == [1, 2, 3]
        assert calls["scatter"] == [rank]
        assert calls["sendrecv"] == [(rank - 1) % 3 + 1]
        assert (calls["broadcast"], calls["all_reduce"]) == ([3], [6])
        assert {"barrier", "all_gather_object", "broadcast_object"} <= set(calls)
        assert not {"all_to_all", "gather_object"} & set(calls)
    assert found("baselines")[0]["gather"] == [1, 2, 3]
    assert found("baselines")[2]["reduce"] == [6]


def test_closed_groups_are_reused(found):
    for threads, descriptors, _ in found("growth"):
        assert threads <= 0 and descriptors <= 0


def test_one_port_is_open_and_every_socket_is_on_loopback(found):
    for sockets in found("sockets"):
        assert sum(listening for listening, _ in sockets) == 1
        assert {address for _, address in sockets} == {"0100007F"}


def test_the_store_admits_only_ranks(found):
    assert found("stranger") == [True] * 5


def test_paddle_is_silent_and_leaves_the_process_alone(outcomes, found):
    assert [outcome.output for outcome in outcomes] == [""] * 5
    assert found("untouched") == [(True, True)] * 5


def die_during_a_receive():
    """Rank 1 stops inside a transfer, so that rank 0 exits with a worker thread in Paddle."""
    from anycomm_paddle._gloo import Gloo

    comm = anycomm.init(BACKEND, timeout=100)
    peer, x = 1 - comm.rank, np.zeros(4)
    comm.exchange([(x, peer)], [(x.copy(), peer)])
    if comm.rank == 1:
        Gloo._call_library = lambda *args: threading.Event().wait()
        work = comm.isend(x, 0)
        with pytest.raises(anycomm.RemoteError, match="own error"):
            while not work.done():
                time.sleep(0.01)
        return
    work, limit = comm.irecv(x, 1), time.monotonic() + 1
    while time.monotonic() < limit:
        assert not work.done()
        time.sleep(0.01)
    raise KeyError("the program's own error")


def test_exit_with_a_worker_inside_paddle():
    failing, other = ranks.run(die_during_a_receive, 2)
    assert (failing.status, other.status) == (1, 0), failing.output + other.output
    assert "KeyError" in failing.output and "FatalError" not in failing.output + other.output


def thousand_splits():
    with anycomm.init(BACKEND) as comm:
        return growth(comm, 1000)


@pytest.mark.slow
def test_a_thousand_splits_leak_nothing():
    for threads, descriptors, resident in ranks.values(thousand_splits, 3, deadline=550):
        assert threads <= 0 and descriptors <= 0 and resident < 8 << 20


def huge():
    with anycomm.init(BACKEND) as comm:
        x = np.zeros(2**31 + 4096, "uint8")
        x[-1] = comm.rank + 1
        ends = [comm.all_reduce(x)[-1]]
        x[-1] += comm.rank
        ends.append(comm.broadcast(x, 1)[-1])
        x[-1] += comm.rank
        comm.send(x, 0) if comm.rank else comm.recv(x, 1)
        return [*ends, x[-1]]


@pytest.mark.slow
def test_over_2_gib():
    assert ranks.values(huge, 2, deadline=550) == [[3, 4, 5]] * 2


def late():
    with anycomm.init(BACKEND, check=False) as comm:
        time.sleep(35 * comm.rank)
        return comm.all_reduce(np.array(1)).item()


@pytest.mark.slow
def test_a_rank_may_be_later_than_gloo_allows():
    assert ranks.values(late, 2) == [2, 2]
