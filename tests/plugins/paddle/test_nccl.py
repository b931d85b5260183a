"""paddle-nccl and the adapter's CUDA side, simulated: see doubles.py."""

import json
import sys
import time

import numpy as np
import pytest

import anycomm
import ranks
import standin
from anycomm import _arrays, _introspect

BACKEND = "paddle-nccl"


def on_device(comm, values, dtype="float32"):
    return _arrays.from_numpy(np.array(values, dtype), "paddle", comm.device)


def read(x):
    return None if x is None else _arrays.to_numpy(x).tolist()


def collectives(comm):
    rank, size = comm.rank, comm.size

    def mine(dtype="float32"):
        return on_device(comm, [rank + 1], dtype)

    def rows():
        return on_device(comm, [[10 * rank + row] for row in range(size)])

    calls = {
        "all_gather": lambda: comm.all_gather(mine("int16")),
        "all_to_all": lambda: comm.all_to_all(rows()),
        "broadcast": lambda: comm.broadcast(mine(), 1),
        "gather": lambda: comm.gather(mine(), 1),
        "scatter": lambda: comm.scatter(rows() if rank == 1 else None, 1, out=mine()),
        "all_reduce": lambda: comm.all_reduce(mine("uint32"), "prod", out=mine("uint32")),
        "avg": lambda: comm.all_reduce(mine("float16"), "avg"),
        "reduce": lambda: comm.reduce(mine(), "max", 1, out=mine() if rank == 1 else None),
        "reduce_scatter": lambda: comm.reduce_scatter(rows()),
        "int16": lambda: comm.all_reduce(mine("int16")),
    }
    return {name: (read(call()), _introspect.last_path(comm)) for name, call in calls.items()}


def streams(comm):
    """A ring shift on Paddle's stream, a side stream and the legacy one."""
    adapter, device, found = _arrays.adapter_named("paddle"), comm.device, []
    own = adapter.current_stream(device)
    after, before = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
    for stream in (own, adapter.new_stream(device), 0):
        with adapter.using(device, stream):
            x, out = on_device(comm, [comm.rank]), on_device(comm, [-1])
            waits = standin.count("synchronize")
            comm.exchange([(x, after)], [(out, before)])
            adapter.assign(x, out)  # races with both transfers unless they are on this stream
            found.append((standin.count("synchronize") - waits, read(x)))
    return found, adapter.current_stream(device) == own


def foreign_arrays(comm):
    import cupy

    with cupy.cuda.Stream(non_blocking=True):
        x = cupy.asarray([comm.rank])
        on_their_stream = comm.all_gather(x).get().tolist()
    comm.barrier()
    return on_their_stream, comm.all_reduce(np.array([1])).tolist(), comm.all_gather_object("a")


def baselines(comm):
    found = {}
    for op, width in (("all_gather", comm.size), ("sendrecv", 1), ("all_reduce", 0)):
        x = on_device(comm, [comm.rank + 1])
        out = on_device(comm, [0] * width) if width else None
        _introspect.baseline(comm, op, x, out)()
        found[op] = read(x if out is None else out)
    return found


def reuse(comm):
    counts = []
    for _ in range(3):
        with comm.split(0) as group:
            group.barrier()
        counts.append(standin.count("communicators"))
    return counts


def adopted(comm):
    from paddle.distributed.communication.group import Group

    from anycomm_paddle import _store
    from anycomm_paddle._library import core

    address = comm.broadcast_object(_store.serve("127.0.0.1"))
    with _store.group_store(address, "theirs", comm.size, 99, []) as store:
        theirs = core.ProcessGroupNCCL.create(store, comm.rank, comm.size, 99)
        theirs.eager_connect()
    with anycomm.adopt(Group(comm.rank, 99, list(range(comm.size)), theirs)) as ours:
        return ours.backend, ours.device, read(ours.all_reduce(on_device(ours, [1])))


def deadline(comm):
    comm.barrier()
    if comm.rank == 0:
        from anycomm_paddle._nccl import Nccl

        # The abort has a thread of its own, and so may come after the program has gone on.
        Nccl.abort = lambda self, abort=Nccl.abort: (time.sleep(0.5), abort(self))
        with pytest.raises(anycomm.CommTimeoutError) as caught:
            comm.barrier(timeout=0.5)
        with pytest.raises(anycomm.CommError, match="can't abort NCCL"):
            on_device(comm, [1])
        return caught.value.ranks
    with pytest.raises(anycomm.CommError):
        for _ in range(600):
            time.sleep(0.1)
            comm.exchange()
    return None


def job():
    import plugins.paddle.doubles  # noqa: F401

    with anycomm.init(BACKEND, timeout=100) as comm:
        checks = (collectives, streams, foreign_arrays, baselines, reuse, adopted)
        found = {check.__name__: check(comm) for check in checks}
        found["clean"] = standin.contexts(), standin.take_faults()
        found["deadline"] = deadline(comm)
    return found


@pytest.fixture(scope="module")
def found():
    return ranks.values(job, 3, env=standin.env(silent=True), deadline=200)


def test_collectives(found):
    for rank, results in enumerate(f["collectives"] for f in found):
        value, path = results.pop("int16")
        assert value == [6] and path != "native"
        assert {path for _, path in results.values()} == {"native"}
        assert {name: value for name, (value, _) in results.items()} == {
            "all_gather": [[1], [2], [3]],
            "all_to_all": [[rank], [10 + rank], [20 + rank]],
            "broadcast": [2],
            "gather": [[1], [2], [3]] if rank == 1 else None,
            "scatter": [10 + rank],
            "all_reduce": [6],
            "avg": [2],
            "reduce": [3] if rank == 1 else None,
            "reduce_scatter": [30 + 3 * rank],
        }


def test_work_is_only_enqueued_on_the_callers_stream(found):
    for rank, f in enumerate(found):
        assert f["streams"] == ([(0, [(rank - 1) % 3])] * 3, True)


def test_other_frameworks_arrays_and_objects(found):
    assert [f["foreign_arrays"] for f in found] == [([[0], [1], [2]], [3], ["a"] * 3)] * 3


def test_baselines(found):
    for rank, f in enumerate(found):
        shifted = [(rank - 1) % 3 + 1]
        assert f["baselines"] == {"all_gather": [1, 2, 3], "sendrecv": shifted, "all_reduce": [6]}


def test_closed_groups_are_reused(found):
    assert all(len(set(f["reuse"])) == 1 for f in found)


def test_adopting_an_nccl_group(found):
    assert [f["adopted"] for f in found] == [(BACKEND, f"cuda:{rank}", [3]) for rank in range(3)]


def test_no_race_and_no_context_on_another_gpu(found):
    assert [f["clean"] for f in found] == [([rank], []) for rank in range(3)]


def test_a_deadline_names_the_late_ranks(found):
    assert found[0]["deadline"] == (1, 2)


@pytest.mark.slow
def test_conformance(tmp_path):
    argv = [sys.executable, "-m", "anycomm", "check", "-n", 2, "--backend", BACKEND]
    argv += ["--device", "cuda", "--array", "paddle", "--plugin", "plugins.paddle.doubles"]
    argv += ["--skip", "failure.*=a failed call stays on Paddle's stream, under the next case"]
    argv += ["--skip", f"strided.*={standin.NO_KERNEL}", "--json", tmp_path / "results.json"]
    result = ranks.command(argv, env=standin.env(), deadline=550)
    assert result.returncode == 0, result.stdout + result.stderr
    results = json.loads((tmp_path / "results.json").read_text())["results"]
    assert sum(case["status"] == "passed" for case in results) > len(results) / 2
