"""torch-nccl under `torch.cuda.graph`."""

import time

import pytest

from plugins.torch import cuda_job
from plugins.torch.cuda_job import gpu, values
from shared_job import Cases

pytestmark = pytest.mark.slow

N = 2
case = Cases()


def replayed(comm, step, warm=True):
    """What `step(x)` gives when replayed with x = [rank + 1] * N, and then with ten times that."""
    import torch

    x, graph, found = gpu([0] * N), torch.cuda.CUDAGraph(), []
    if warm:
        step(x)
    with torch.cuda.graph(graph):
        result = step(x)
    for scale in (1, 10):
        x.fill_(scale * (comm.rank + 1))
        graph.replay()
        found.append(values(result))
    assert values(comm.all_reduce(gpu([1]))) == [N]
    return found


@case
def a_blocking_call(comm):
    assert replayed(comm, comm.all_reduce) == [[3, 3], [30, 30]]


@case
def a_first_call(comm):
    assert replayed(comm, comm.all_reduce, warm=False) == [[3, 3], [30, 30]]


@case
def an_async_call(comm):
    found = replayed(comm, lambda x: comm.all_reduce(x, async_op=True).wait())
    assert found == [[3, 3], [30, 30]]


@case
def results_that_the_capture_allocates(comm):
    import torch

    def step(x):
        rows = comm.all_gather(x)
        work = comm.reduce_scatter(rows, async_op=True)
        del rows
        torch.full((N, N), -1.0, device="cuda")  # it would get the memory of `rows`
        return comm.all_to_all(work.wait())

    assert replayed(comm, step) == [[2, 4], [20, 40]]


@case
def messages_and_views(comm):
    import torch

    def step(x):
        out, peer = torch.zeros(2 * N, device="cuda"), 1 - comm.rank
        comm.exchange([(x, peer)], [(out[::2], peer)], async_op=True).wait()
        return out

    theirs = 2 - comm.rank
    assert replayed(comm, step) == [[theirs, 0] * N, [10 * theirs, 0] * N]


@case
def a_refused_call_spoils_nothing(comm):
    import torch

    def step(x):
        if torch.cuda.is_current_stream_capturing():
            for call in (
                comm.barrier,
                lambda: comm.all_gather_object(1),
                lambda: comm.all_reduce(torch.ones(1)),
                lambda: comm.split(0),
            ):
                with pytest.raises(RuntimeError, match="captur"):
                    call()
        return comm.all_reduce(x)

    assert replayed(comm, step) == [[3, 3], [30, 30]]
    comm.barrier()


@case
def earlier_work_does_not_spoil_a_capture(comm):
    """anycomm's threads watch a call that is in flight, all through a capture of the program's."""
    import torch

    x, graph, stream = gpu([1]), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    values(comm.all_reduce(x))
    work = comm.all_reduce(x, async_op=True)
    with torch.cuda.stream(stream):
        graph.capture_begin()  # `torch.cuda.graph` would wait for the device first
        ones = torch.ones(1, device="cuda")
        time.sleep(0.5)
        graph.capture_end()
    graph.replay()
    assert (values(ones), values(work.wait())) == ([1], [N * N])


def job():
    return cuda_job.on_own_communicators(case)


@pytest.mark.parametrize("name", case)
def test(name):
    cuda_job.assert_passed(name, cuda_job.shared(job, N))
