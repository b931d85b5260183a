"""What is particular to torch-gloo. The conformance suite covers the calls' meaning."""

import gc
import hashlib
import os
import signal
import time
from pathlib import Path

import numpy as np
import pytest

import anycomm
import ranks
from anycomm import _introspect
from anycomm._dtypes import DTYPES, numpy_dtype, reductions_of

ORACLES = {"sum": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum}
REAL = [dtype for dtype in DTYPES if dtype != "bool" and "complex" not in dtype]
REDUCTIONS = [(dtype, op) for dtype in REAL for op in reductions_of(dtype) if op != "avg"]
MOVES = ("broadcast", "all_gather", "all_to_all", "gather", "scatter")
OBJECT_CALLS = ("all_gather_object", "broadcast_object", "gather_object", "scatter_object")


def listening():
    """The local addresses, in the kernel's hexadecimal, on which this process takes TCP."""
    links = {os.readlink(fd) for fd in Path("/proc/self/fd").iterdir() if fd.is_symlink()}
    tables = [path for path in map(Path, ("/proc/net/tcp", "/proc/net/tcp6")) if path.exists()]
    rows = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
    mine = [row for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in links]
    return [row[1].partition(":")[0] for row in mine]


def resources():
    gc.collect()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    counts = (len(os.listdir(f"/proc/self/{name}")) for name in ("task", "fd"))
    return (*counts, pages * os.sysconf("SC_PAGE_SIZE"))


def sample(dtype, rank):
    random = np.random.default_rng(rank)
    if "float" in dtype:
        return random.uniform(0.5, 2, 1001).astype(numpy_dtype(dtype))
    return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, 1001, dtype)


def reduced(comm, dtype, op):
    x, everyone = sample(dtype, comm.rank), np.stack([sample(dtype, r) for r in range(comm.size)])
    out = comm.all_reduce(x, op, out=np.empty_like(x))
    if "float" in dtype:
        tolerance = {"bfloat16": 2e-2, "float16": 2e-3, "float32": 1e-6, "float64": 1e-15}[dtype]
        right = np.allclose(
            out.astype(float), ORACLES[op].reduce(everyone.astype(float)), tolerance, 0
        )
    else:
        right = np.array_equal(out, ORACLES[op].reduce(everyone, dtype=dtype))
    untouched = np.array_equal(x, everyone[comm.rank])
    return _introspect.last_path(comm), right, untouched, hashlib.sha1(out.tobytes()).hexdigest()


def operands(comm, op):
    """`x` and `out` for a call whose root is rank 1."""
    one = np.arange(4, dtype="float32") + 10 * comm.rank
    rows, at_root = np.stack([one + 100 * r for r in range(comm.size)]), comm.rank == 1
    return {
        "broadcast": (one, None),
        "all_gather": (one, rows * 0),
        "all_to_all": (rows, rows * 0),
        "gather": (one, rows * 0 if at_root else None),
        "scatter": (rows if at_root else None, one * 0),
        "all_reduce": (one, one * 0),
        "reduce": (one, one * 0 if at_root else None),
        "reduce_scatter": (rows, one * 0),
    }[op]


def beside_baseline(comm, op):
    ours, theirs = operands(comm, op), operands(comm, op)
    arguments = {"root": 1} if op in ("broadcast", "gather", "scatter", "reduce") else {}
    getattr(comm, op)(ours[0], **arguments, **({} if op == "broadcast" else {"out": ours[1]}))
    path = _introspect.last_path(comm)
    _introspect.baseline(comm, op, *theirs, root=1)()
    return path, all(map(np.array_equal, ours, theirs))


def other_baselines(comm):
    x, out = np.full(3, comm.rank, "int16"), np.zeros(3, "int16")
    _introspect.baseline(comm, "sendrecv", x, out)()
    _introspect.baseline(comm, "barrier", None, None)()
    for op in OBJECT_CALLS:
        _introspect.baseline(comm, op, list(range(comm.size)), None, root=1)()
    # Every rank asks for both, and rank 0 sends to rank 1.
    send = _introspect.baseline(comm, "send", x + 7, None, root=1)
    recv = _introspect.baseline(comm, "recv", None, x, root=0)
    (send, recv, lambda: None)[comm.rank]()
    send = _introspect.baseline(comm, "send_object", "hello", None, root=1)
    recv = _introspect.baseline(comm, "recv_object", None, None, root=0)
    (send, recv, lambda: None)[comm.rank]()
    return int(out[0]), int(x[0]), _introspect.baseline(comm, "all_reduce", x, x)


def churn(comm, times):
    def once(index):
        with comm.split((comm.rank + index) % comm.size == 0) as child:
            assert child.all_reduce(np.ones(1))[0] == child.size
            child.exchange(
                [(np.ones(1), child.size - 1 - child.rank)],
                [(np.ones(1), child.size - 1 - child.rank)],
            )

    for index in range(3):
        once(index)
    before = resources()
    for index in range(times):
        once(index)
    return [late - early for early, late in zip(before, resources(), strict=True)]


def tour():
    import torch.distributed as dist

    with anycomm.init("torch-gloo") as comm:
        found = {
            "ports": listening(),
            "reductions": {case: reduced(comm, *case) for case in REDUCTIONS},
            "calls": {
                op: beside_baseline(comm, op)
                for op in (*MOVES, "all_reduce", "reduce", "reduce_scatter")
            },
            "default group": dist.is_initialized(),
            "growth": churn(comm, 12),
        }
        found["baselines"] = other_baselines(comm)
    return {**found, "ports after": listening()}


@pytest.fixture(scope="module")
def found():
    # On one host the variable is ignored, even if it names no interface.
    return ranks.values(tour, 3, env={"GLOO_SOCKET_IFNAME": "absent0", "TORCH_GLOO_LAZY_INIT": "1"})


@pytest.mark.parametrize(("dtype", "op"), REDUCTIONS)
def test_reductions_are_right_and_native_where_gloo_has_them(found, dtype, op):
    lacking = dtype in ("int16", "uint16") or (
        dtype in ("uint32", "uint64") and op in ("min", "max")
    )
    (result,) = {rank["reductions"][dtype, op] for rank in found}
    assert result[:3] == ("generic" if lacking else "native", True, True)


@pytest.mark.parametrize("op", [*MOVES, "all_reduce", "reduce", "reduce_scatter"])
def test_each_call_agrees_with_its_baseline(found, op):
    path = "generic" if op.startswith("reduce") else "native"
    assert [rank["calls"][op] for rank in found] == [(path, True)] * 3


def test_the_other_baselines(found):
    assert [rank["baselines"] for rank in found] == [(2, 0, None), (0, 7, None), (1, 2, None)]


def test_it_listens_on_loopback_only_until_closed(found):
    for rank in found:
        assert set(rank["ports"]) == {"0100007F"}
        assert rank["ports after"] == []


def test_the_default_group_is_left_alone(found):
    assert not any(rank["default group"] for rank in found)


def test_splits_leave_no_thread_or_descriptor(found):
    for threads, descriptors, _ in (rank["growth"] for rank in found):
        assert threads <= 2 and descriptors <= 2  # a thread may be on its way out


def a_thousand_splits():
    with anycomm.init("torch-gloo") as comm:
        return churn(comm, 1000)


@pytest.mark.slow
def test_a_thousand_splits_leak_nothing():
    for threads, descriptors, memory in ranks.values(a_thousand_splits, 3, deadline=500):
        assert threads <= 2 and descriptors <= 2 and memory < 8 << 20


def huge():
    count = (1 << 31) + 4099
    with anycomm.init("torch-gloo") as comm:
        x, seen = np.full(count, comm.rank + 1, "uint8"), []
        for call in (
            lambda: comm.all_reduce(x),
            lambda: comm.broadcast(np.add(x, comm.rank, out=x), 1),
            lambda: comm.recv(x, 1) if comm.rank == 0 else comm.send(np.add(x, 1, out=x), 0),
        ):
            call()
            seen.append((int(x.min()), int(x.max())))
        return seen


@pytest.mark.slow
def test_over_two_gibibytes():
    assert ranks.values(huge, 2, deadline=500) == [[(3, 3), (4, 4), (5, 5)]] * 2


def stuck(how, flag):
    """Rank 0 is left with worker threads inside Gloo, waiting for rank 1."""
    comm = anycomm.init("torch-gloo", check=False)
    if comm.rank == 1:
        if how == "killed":
            comm.isend(np.ones(1 << 28, "uint8"), 0)
            time.sleep(0.05)  # part of the message has gone
            os.kill(os.getpid(), signal.SIGKILL)
        while not os.path.exists(flag):
            time.sleep(0.02)
        return None
    works = [comm.irecv(np.empty(1 << 28, "uint8"), 1), comm.all_reduce(np.ones(9), async_op=True)]
    with pytest.raises(anycomm.CommError) as caught:
        works[1].wait(timeout=0.5 if how == "late" else 60)
    comm.close()
    Path(flag).touch()
    return type(caught.value).__name__


@pytest.mark.parametrize(
    ("how", "error"), [("late", "CommTimeoutError"), ("killed", "PeerLostError")]
)
def test_a_rank_exits_cleanly_with_threads_left_waiting(how, error, tmp_path):
    survivor, _ = ranks.run(stuck, 2, how, str(tmp_path / "closed"))
    assert (survivor.status, survivor.returned) == (0, True), survivor.output
    assert survivor.value == error
