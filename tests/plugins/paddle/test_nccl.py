"""paddle-nccl and the adapter's CUDA side, simulated: see doubles.py."""

import ctypes
import json
import os
import signal
import sys
import threading

import numpy as np
import pytest

import anycomm
import ranks
import standin
from anycomm import _arrays, _introspect
from gpu.cases import eventually
from launched import attempt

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


def out_of_place(comm):
    """The copies and kernels of Paddle's that two reductions take, and their input afterwards."""
    x, out = on_device(comm, [comm.rank]), on_device(comm, [-1])
    before = standin.count("memcpy") + standin.count("kernel")
    comm.all_reduce(x, out=out)
    comm.reduce(x, root=1, out=out if comm.rank == 1 else None)
    return standin.count("memcpy") + standin.count("kernel") - before, read(x), read(out)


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


def overlap(comm):
    """Paddle's stream runs on while a receive waits for a send that has yet to be made."""
    after, before = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
    work = comm.irecv(on_device(comm, [-1]), before) if comm.rank else None
    meanwhile = on_device(comm, [5]).numpy().tolist()
    comm.barrier()
    got = [0] if work is None else read(work.wait())
    if after:
        comm.send(on_device(comm, [got[0] + 1]), after)
    return meanwhile, got


def graph(comm):
    """Paddle captures its current stream, by default for this thread only."""
    import cupy

    adapter = _arrays.adapter_named("paddle")
    stream = cupy.cuda.ExternalStream(adapter.current_stream(comm.device))
    x, copy = on_device(comm, [1]), on_device(comm, [0])
    stream.begin_capture(cupy.cuda.runtime.streamCaptureModeThreadLocal)
    comm.all_reduce(x)
    comm.all_reduce(x, async_op=True).wait()
    adapter.assign(copy, x)
    with pytest.raises(RuntimeError, match="captur"):
        comm.barrier()
    captured = stream.end_capture()
    for _ in range(2):
        captured.launch(stream)
    return read(copy)


def threads(comm):
    """Rank 0's second thread waits for a stream of its own, which the other ranks hold up."""
    adapter, device = _arrays.adapter_named("paddle"), comm.device
    own, found = adapter.current_stream(device), []

    def reduce_and_read():
        with adapter.using(device, adapter.new_stream(device)):
            found.append(read(comm.all_reduce(on_device(comm, [1]))))

    if comm.rank:
        comm.recv_object(0)
        reduce_and_read()
        return found
    launched = standin.count("launch")
    (thread := threading.Thread(target=reduce_and_read)).start()
    eventually(lambda: standin.count("launch") > launched and standin.count("waiting"))
    assert adapter.current_stream(device) == own and read(on_device(comm, [2])) == [2]
    for peer in range(1, comm.size):
        comm.send_object("go", peer)
    thread.join()
    return found


def foreign_arrays(comm):
    import cupy

    with cupy.cuda.Stream(non_blocking=True):
        x = cupy.asarray([comm.rank])
        on_their_stream = comm.all_gather(x).get().tolist()
    comm.barrier()
    return on_their_stream, comm.all_reduce(np.array([1])).tolist(), comm.all_gather_object("a")


def baselines(comm):
    from plugins.paddle.doubles import state

    found = {"Paddle's groups before": len(state.gids), "Paddle loaded NCCL": state.nccl_loaded}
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
            _introspect.baseline(group, "all_reduce", on_device(comm, [1]), None)()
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
    """The stream is usable again afterwards."""
    with comm.split(0) as group:
        x = group.all_reduce(on_device(comm, [1]))
        x.numpy()
        if comm.rank:
            eventually(lambda: attempt(group.exchange))
            return None
        group.all_reduce(x, timeout=0.5)
        x.numpy()
        return attempt(group.barrier)[:2], read(on_device(comm, [1]))


def death(flag):
    import paddle

    import plugins.paddle.doubles  # noqa: F401

    with anycomm.init(BACKEND, timeout=100) as comm:
        x = comm.all_reduce(on_device(comm, [1]))
        paddle.device.synchronize()
        if comm.rank:
            eventually(flag.exists)
            os.kill(os.getpid(), signal.SIGKILL)
        comm.all_reduce(x)
        sys.setswitchinterval(1000)  # so that no other thread runs Python from here on
        ctypes.PyDLL(None).mkdir(bytes(flag), 0o700)
        paddle.device.synchronize()
        sys.setswitchinterval(0.005)
        return attempt(comm.barrier)[:2]


def job():
    import plugins.paddle.doubles  # noqa: F401

    with anycomm.init(BACKEND, timeout=100) as comm:
        checks = [collectives, out_of_place, streams, overlap, graph, threads, foreign_arrays]
        found = {check.__name__: check(comm) for check in [*checks, baselines, reuse, adopted]}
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


def test_a_reduction_out_of_place_copies_nothing(found):
    assert [f["out_of_place"] for f in found] == [(0, [rank], [3]) for rank in range(3)]


def test_an_early_receive_holds_up_no_other_work(found):
    assert [f["overlap"] for f in found] == [([5], [rank]) for rank in range(3)]


def test_calls_are_captured_and_replayed(found):
    assert [f["graph"] for f in found] == [[3**4]] * 3


def test_a_thread_that_waits_for_the_device_holds_up_no_other(found):
    assert [f["threads"] for f in found] == [[[3]]] * 3


def test_work_is_only_enqueued_on_the_callers_stream(found):
    for rank, f in enumerate(found):
        assert f["streams"] == ([(0, [(rank - 1) % 3])] * 3, True)


def test_other_frameworks_arrays_and_objects(found):
    assert [f["foreign_arrays"] for f in found] == [([[0], [1], [2]], [3], ["a"] * 3)] * 3


def test_baselines(found):
    for rank, f in enumerate(found):
        shifted = [(rank - 1) % 3 + 1]
        assert f["baselines"] == {
            "Paddle's groups before": 0,
            "Paddle loaded NCCL": True,
            "all_gather": [1, 2, 3],
            "sendrecv": shifted,
            "all_reduce": [6],
        }


def test_channels_are_freed_and_paddles_groups_reused(found):
    assert all(len(set(f["reuse"])) == 1 for f in found)


def test_adopting_an_nccl_group(found):
    assert [f["adopted"] for f in found] == [(BACKEND, f"cuda:{rank}", [3]) for rank in range(3)]


def test_no_race_and_no_context_on_another_gpu(found):
    assert [f["clean"] for f in found] == [([rank], []) for rank in range(3)]


def test_a_deadline_frees_the_stream_and_names_the_late_ranks(found):
    assert found[0]["deadline"] == (("CommTimeoutError", [1, 2]), [1])


def test_a_dead_peer_frees_and_is_named_to_a_program_that_holds_the_gil(tmp_path):
    survivor, _ = ranks.run(death, 2, tmp_path / "waiting", env=standin.env(silent=True))
    assert survivor.value == ("PeerLostError", [1])


@pytest.mark.slow
def test_conformance(tmp_path):
    argv = [sys.executable, "-m", "anycomm", "check", "-n", 2, "--backend", BACKEND]
    argv += ["--device", "cuda", "--array", "paddle", "--plugin", "plugins.paddle.doubles"]
    argv += ["--skip", f"strided.*={standin.NO_KERNEL}", "--json", tmp_path / "results.json"]
    result = ranks.command(argv, env=standin.env(), deadline=550)
    assert result.returncode == 0, result.stdout + result.stderr
    results = json.loads((tmp_path / "results.json").read_text())["results"]
    passed = {case["case"] for case in results if case["status"] == "passed"}
    assert len(passed) > len(results) / 2
    assert {"connect.several", "rebuild.newcomer", "rebuild.after.abort"} <= passed
