"""CuPy arrays on `shm` and `mpi`: staged, or passed through to an MPI that is CUDA-aware."""

import numpy as np
import pytest

import anycomm
import ranks
import standin
from anycomm import _introspect
from gpu.cases import device, new_stream, swap, values


def exercise(comm):
    """Every array is still being filled on a side stream when its call is made."""
    rank, peer, paths = comm.rank, 1 - comm.rank, set()
    with new_stream():
        for call, expected in [
            (lambda: comm.all_gather(device([rank])), [[0], [1]]),
            (lambda: comm.all_reduce(device([rank + 1] * 50_000)), [3] * 50_000),
            (lambda: comm.all_reduce(device([rank]), "avg"), [0.5]),
            (lambda: comm.broadcast(device([rank + 1]), 1), [2]),
            (lambda: swap(comm, device([rank]))[0], [peer]),
        ]:
            assert values(call()) == expected
            paths.add(_introspect.last_path(comm))
        x = device([rank, -1, 2, -1])
        comm.all_reduce(x[::-1][1::2])
        assert values(x) == [1, -1, 4, -1]
        for item in comm.all_gather_object([device([rank]), device([rank] * 50_000)])[peer]:
            assert item.device.id == rank and (item.get() == peer).all()

    for start, expected in [
        (lambda: comm.all_reduce(device([rank]), "avg", async_op=True), [0.5]),
        (lambda: comm.all_reduce(device([1], "bfloat16"), async_op=True), [2]),
        (lambda: swap(comm, device([rank]), async_op=True), [peer]),
        (lambda: comm.exchange([(device([7]), rank)], [(device([0]), rank)], async_op=True), [7]),
    ]:
        with new_stream():  # which is dropped, with the call in flight
            work = start()
        with new_stream():
            result = work.wait()
            assert values(result[0] if isinstance(result, list) else result) == expected

    mixed = comm.all_reduce(device([1]) if rank else np.float32([2]))
    assert (mixed.get() if rank else mixed).tolist() == [3]
    return paths


def staged(backend):
    import cupy

    with anycomm.init(backend, device="cuda", timeout=90) as comm:
        assert cupy.cuda.Device().id == comm.rank
        paths = exercise(comm)
    with anycomm.init(backend, timeout=90) as host:
        assert values(host.all_reduce(device([1]))) == [2]
    return paths, standin.contexts(), standin.take_faults()


@pytest.mark.parametrize("backend", ["shm", "mpi"])
def test_device_arrays_are_staged(backend):
    results = ranks.values(staged, 2, backend, env=standin.env(kernels=True))
    assert results == [({"staged"}, [rank], []) for rank in (0, 1)]


def passed_through(backend):
    import cupy  # noqa: F401 - or init would import torch and Paddle, to look for a GPU

    from anycomm_mpi import _library

    assert not _library.cuda_aware()
    _library.cuda_aware = lambda: True
    with anycomm.init(backend, device="cuda", timeout=90) as comm:
        x, rows = device([comm.rank]), device([[9], [9]])
        before = standin.count("memcpy")
        comm.all_gather(x, out=rows)
        assert (standin.count("memcpy"), _introspect.last_path(comm)) == (before, "native")
        assert values(rows) == [[0], [1]]
        paths = exercise(comm)
    return paths, standin.contexts(), standin.take_faults()


def test_a_cuda_aware_mpi_gets_device_memory_once_its_stream_is_done():
    """Simulated: this MPI is not CUDA-aware, but it can read the stand-in's memory."""
    env = standin.env(kernels=True, host_visible=True)
    results = ranks.values(passed_through, 2, "mpi", env=env)
    assert results == [({"native", "staged"}, [rank], []) for rank in (0, 1)]
