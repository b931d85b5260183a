"""The device path on `cupy-nccl`: stream order, buffer lifetimes, staging and objects."""

import gc
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import anycomm
import standin
from anycomm import _introspect
from gpu.cases import Cases, connected, device, eventually, new_stream, swap, values


def calls(comm):
    """Each fixed-shape call, with the result that it must give."""
    rank, peer = comm.rank, 1 - comm.rank

    def ping():
        if rank == 0:
            return comm.send(device([5]), 1)
        return comm.recv(device([0]), 0)

    return [
        (lambda: comm.all_gather(device([rank])), [[0], [1]]),
        (lambda: comm.all_reduce(device([rank + 1])), [3]),
        (lambda: comm.all_reduce(device([rank]), "avg", out=device([9])), [0.5]),
        (lambda: comm.broadcast(device([rank + 1]), 1), [2]),
        (lambda: comm.reduce(device([rank + 1]), "max", 1), [2] if rank else None),
        (lambda: comm.reduce_scatter(device([[1], [2]])), [2 + 2 * rank]),
        (lambda: comm.all_to_all(device([rank, rank + 2])), [2 * rank, 2 * rank + 1]),
        (lambda: comm.gather(device([rank])), None if rank else [[0], [1]]),
        (lambda: comm.scatter(None if rank else device([[4], [5]]), out=device([0])), [4 + rank]),
        (lambda: swap(comm, device([rank]))[0], [peer]),
        (ping, [5] if rank else None),
    ]


case = Cases(2, connected, kernels=True)


@case
@standin.slow_device()
def calls_follow_the_current_stream_both_ways(comm):
    import cupy

    for stream in (cupy.cuda.Stream.null, new_stream(), cupy.cuda.Stream.ptds):
        with stream:
            for call, expected in calls(comm):
                assert values(call()) == expected


@case
def calls_do_not_wait_for_a_late_peer(comm):
    for call, _ in calls(comm):  # NCCL connects at the first call of each kind
        values(call())
    with anycomm.init("shm", timeout=30) as host:
        if comm.rank == 1:
            host.barrier()  # passed only once rank 0 has made all its calls
        before = standin.count("synchronize")
        results = [(call(), expected) for call, expected in calls(comm)]
        assert standin.count("synchronize") == before
        if comm.rank == 0:
            host.barrier()
    for result, expected in results:
        assert values(result) == expected


@case
def contiguous_arrays_are_not_copied(comm):
    x, rows = device([1, 2]), device([[0, 0], [0, 0]])
    for call in (
        lambda: comm.all_reduce(x),
        lambda: comm.all_gather(x, out=rows),
        lambda: comm.all_gather(rows[comm.rank], out=rows),
        lambda: comm.reduce_scatter(rows, out=rows[comm.rank]),
        lambda: comm.broadcast(x),
    ):
        before = [standin.count(name) for name in ("memcpy", "kernel", "launch")]
        call()
        before[2] += 1
        assert [standin.count(name) for name in ("memcpy", "kernel", "launch")] == before
        assert _introspect.last_path(comm) == "native"


@case
@standin.slow_device()
def wait_orders_another_stream(comm):
    before = standin.count("synchronize")
    with new_stream():
        work = comm.all_reduce(device([comm.rank + 1]), async_op=True)
    for _ in range(2):  # each wait orders the stream that is current then
        with new_stream():
            result = work.wait()
            assert standin.count("synchronize") == before
            assert values(result) == [3]
            before = standin.count("synchronize")


@case
@standin.slow_device()
def wait_orders_a_strided_result(comm):
    with new_stream():
        x = device([comm.rank, -1, 2, -1])
        work = comm.all_reduce(x[::2], async_op=True)
    with new_stream():
        work.wait()
        assert values(x) == [1, -1, 4, -1]


@case
def done_is_the_devices_completion(comm):
    with anycomm.init("shm", timeout=30) as host:
        x = device([comm.rank])
        if comm.rank == 0:
            work = comm.irecv(x, 1)
            assert not work.done()
            host.barrier()
        else:
            host.barrier()
            work = comm.isend(x, 0)
        eventually(work.done)
    with new_stream():
        assert values(x) == [1]


@case
@standin.slow_device()
def a_call_sees_what_an_asynchronous_one_before_it_wrote(comm):
    with new_stream():
        x = device([1, 0, 2, 0])
        works = [comm.all_reduce(x[::2], async_op=True) for _ in range(2)]
        assert values(comm.all_gather(x[::2])) == [[4, 8]] * 2
        assert works[0].wait() is not None


@case
def a_first_receive_does_not_wait_for_its_peer(comm):
    with comm.split(0) as fresh, new_stream():
        if comm.rank == 0:  # the peer sends only after this rank's collective
            first, second = fresh.irecv(device([0]), 1), fresh.irecv(device([0]), 1)
            values(comm.all_reduce(device([1])))
            reply = fresh.isend(device([3, 0])[::2], 1)
            assert [values(work.wait()) for work in (second, first)] == [[2], [1]]
            reply.wait()
        else:
            values(comm.all_reduce(device([1])))
            fresh.send(device([1]), 0)
            fresh.send(device([2]), 0)
            assert values(fresh.recv(device([0]), 0)) == [3]


@case
def an_asynchronous_barrier_blocks_in_its_wait(comm):
    comm.barrier()
    with anycomm.init("shm", timeout=30) as host:
        if comm.rank == 1:
            host.barrier()
        work = comm.barrier(async_op=True)
        if comm.rank == 0:
            assert not work.done()
            host.barrier()
        assert work.wait() is None and work.done()


@case
@standin.slow_device()
def a_new_size_stays_in_the_order_of_a_threads_own_stream(comm):
    import cupy

    with cupy.cuda.Stream.ptds:
        for size in (777, 77_777):
            assert values(comm.all_reduce(device([1] * size))) == [2] * size


@case
def a_call_runs_few_frames_and_records_one_event(comm):
    x, rows, frames = device([1]), device([[0], [0]]), []
    planned = [
        (1, lambda: comm.all_reduce(x)),
        (1, lambda: comm.all_gather(x, out=rows)),
        (1, lambda: comm.all_gather(x)),
        (1, lambda: comm.recv(x, 0) if comm.rank else comm.send(x, 1)),
        (2, lambda: comm.all_reduce(x, async_op=True).wait()),
    ]

    def profile(frame, event, argument):
        if event == "call":  # in any module, and the lambda too
            frames.append(frame.f_code.co_qualname)

    for events, call in planned:
        call()
        before = standin.count("records")
        frames.clear()
        sys.setprofile(profile)
        call()
        sys.setprofile(None)
        assert standin.count("records") == before + events
        assert len(frames) <= 10, frames
    values(x)


@case
def buffers_outlive_a_dropped_work(comm):
    import cupy

    cupy.cuda.Device().synchronize()
    comm.barrier()
    gc.collect()
    before = standin.count("bytes")
    with standin.slow_device(), new_stream():
        comm.all_gather(device(np.ones(1000)), async_op=True)
        swap(comm, device(np.ones(1000)), async_op=True)
        comm.all_reduce(device(np.ones(1000)))
    gc.collect()
    assert not standin.take_faults()
    cupy.cuda.Device().synchronize()
    eventually(lambda: standin.count("bytes") < before + 1000)


@case
def finished_calls_let_go_without_another_call(comm):
    before = standin.count("bytes")
    for _ in range(30):
        comm.all_gather(device(np.ones(100))).get()
    eventually(lambda: standin.count("bytes") <= before)


@case
def a_pending_receive_holds_no_other_streams_buffers(comm):
    with new_stream():
        x = device([comm.rank])
        work = comm.irecv(x, 1) if comm.rank == 0 else None
    before = standin.count("bytes")
    with new_stream():
        comm.all_gather(device(np.ones(1000))).get()
        try:
            eventually(lambda: standin.count("bytes") <= before)
        finally:
            comm.barrier()
            work = work or comm.isend(device([1]), 0)
            eventually(work.done)


@case
@standin.slow_device()
def generic_reductions_stay_in_order(comm):
    with new_stream():
        for size in (3, 100_000):
            x = comm.all_reduce(device([comm.rank + 1] * size, "int16"))
            assert _introspect.last_path(comm) != "native"
            assert (x.get() == 3).all()


@case
@standin.slow_device()
def strided_arrays_stay_in_order(comm):
    with new_stream():
        x = device(np.arange(6).reshape(2, 3) + comm.rank)
        rows = comm.all_gather(x.T[::-1])
        expected = np.arange(6).reshape(2, 3).T[::-1]
        assert values(rows) == [expected.tolist(), (expected + 1).tolist()]
        comm.broadcast(x[:, ::-2], 0)
        assert values(x) == [[0, 1 + comm.rank, 2], [3, 4 + comm.rank, 5]]


@case
def host_arrays_are_staged(comm):
    for size in (2, 100_000):
        x = np.full(size, comm.rank + 1.0)
        assert comm.all_reduce(x) is x and (x == 3).all()
        assert _introspect.last_path(comm) == "staged"
    work = comm.all_gather(np.int8([comm.rank]), async_op=True)
    eventually(work.done)
    assert work.wait().tolist() == [[0], [1]]


@case
def ranks_may_mix_host_and_device_arrays(comm):
    x = comm.all_reduce(device([1]) if comm.rank else np.float32([2]))
    assert (x.get() if comm.rank else x).tolist() == [3]


@case
def objects_bring_device_arrays_to_this_gpu(comm):
    import cupy

    with new_stream():
        sent = {"gpu": device([[comm.rank, 7]]), "host": np.arange(3), "view": device([1, 2])[::-1]}
        for rank, item in enumerate(comm.all_gather_object(sent)):
            assert type(item["gpu"]) is cupy.ndarray and item["gpu"].device.id == comm.rank
            assert values(item["gpu"]) == [[rank, 7]] and values(item["view"]) == [2, 1]
            assert type(item["host"]) is np.ndarray
        item = comm.broadcast_object(sent, 1, arrays="numpy")
        assert comm.rank == 1 or type(item["gpu"]) is np.ndarray
    assert standin.contexts() == [comm.rank]


@case
def ragged_calls_stay_in_order(comm):
    with new_stream():
        parts = comm.all_gather_v(device([comm.rank] * (comm.rank + 1)))
        assert [values(part) for part in parts] == [[0], [1, 1]]
        parts = comm.all_to_all_v([device([comm.rank]), device([comm.rank] * 2)])
        assert [values(part) for part in parts] == [[r] * (comm.rank + 1) for r in (0, 1)]


@case
def a_new_thread_touches_no_other_gpu(comm):
    def work():
        comm.all_reduce(x)
        comm.all_gather_object(np.arange(3))
        comm.barrier()

    x = device([1])
    with ThreadPoolExecutor(1) as pool:
        pool.submit(work).result()
    assert values(x) == [2]
    assert standin.contexts() == [comm.rank]


@case
def split_and_close_leave_no_communicator(comm):
    before = standin.count("communicators")
    with comm.split(0, -comm.rank) as child:
        assert standin.count("communicators") > before
        rows = child.all_gather(device([comm.rank]))
    assert values(rows) == [[1], [0]]
    assert standin.count("communicators") == before
    assert standin.count("ncclCommAbort") == 0


@case
def a_forked_child_leaves_nccl_alone(comm):
    if (pid := os.fork()) == 0:
        import atexit

        atexit._run_exitfuncs()
        for backend in gc.get_objects():
            if type(backend).__name__ == "CupyNccl":
                vars(backend).clear()  # as the end of the interpreter would
        sys.stderr.flush()
        os._exit(0)
    assert os.waitpid(pid, 0)[1] == 0
    assert values(comm.all_reduce(device([1]))) == [2]


@case
def baselines_give_the_same_results(comm):
    rank = comm.rank
    rows = [[0], [1]]
    for op, x, out, expected in [
        ("all_gather", [rank], [[9], [9]], rows),
        ("all_reduce", [rank + 1], [9], [3]),
        ("reduce_scatter", [[1], [2]], [9], [2 + 2 * rank]),
        ("reduce", [rank + 1], None if rank else [9], [3]),
        ("all_to_all", [[rank], [rank]], [[9], [9]], rows),
        ("gather", [rank], None if rank else [[9], [9]], rows),
        ("scatter", None if rank else rows, [9], [rank]),
        ("sendrecv", [rank], [9], [1 - rank]),
    ]:
        x, out = (None if given is None else device(given) for given in (x, out))
        _introspect.baseline(comm, op, x, out)()
        _introspect.synchronize(comm)
        assert out is None or values(out) == expected, op
    assert _introspect.baseline(comm, "all_reduce", device([1], "int16"), None) is None
    assert _introspect.baseline(comm, "all_gather_object", {}, None) is None


@case
def an_array_on_another_gpu_is_refused(comm):
    import cupy

    with cupy.cuda.Device(4 + comm.rank):
        x = device([1])
    with pytest.raises(ValueError, match=f"cuda:{4 + comm.rank}"):
        comm.all_reduce(x)
    with x.device:  # the communicator's device needn't be the current one
        comm.barrier()
        assert cupy.cuda.Device().id == 4 + comm.rank


test_streams = case.tests(__file__)
