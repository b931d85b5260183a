"""torch-nccl's calls on torch's CUDA build, with each of its allocators."""

import numpy as np
import pytest

import standin
from anycomm import _arrays, _introspect
from plugins.torch import cuda_job
from plugins.torch.cuda_job import eventually, folder, gpu, values
from shared_job import Cases

pytestmark = pytest.mark.slow

N = 3
ALL = np.stack([np.arange(1, 7).reshape(N, 2) + 10 * rank for rank in range(N)])
"""Each rank's input."""
case, native_case = Cases(), Cases()


def blank(*shape):
    return gpu(np.zeros(shape))


@case
def collectives_are_native_and_keep_their_input(comm):
    rank, x = comm.rank, gpu(ALL[comm.rank])
    at_root = rank == 1
    for call, expected in [
        (lambda **how: comm.all_gather(x, **how), ALL),
        (lambda **how: comm.all_to_all(x, **how), ALL[:, rank]),
        (lambda **how: comm.gather(x, 1, **how), ALL if at_root else None),
        (lambda **how: comm.scatter(x if at_root else None, 1, out=blank(2), **how), ALL[1, rank]),
        (lambda **how: comm.all_reduce(x, "max", out=blank(N, 2), **how), ALL.max(0)),
        (lambda **how: comm.reduce_scatter(x, **how), ALL.sum(0)[rank]),
    ]:
        for result in (call(), call(async_op=True).wait()):
            assert np.array_equal(values(result), expected)
            assert _introspect.last_path(comm) == "native"
    assert np.array_equal(values(x), ALL[rank])


@case
def a_view_is_sent_and_received(comm):
    x, out = gpu(ALL[comm.rank]), blank(N, 2)
    before, after = (comm.rank - 1) % N, (comm.rank + 1) % N
    comm.exchange([(x[1], after)], [(out[2], before)])
    comm.exchange([(x[:, 1][:2], after)], [(out[1], before)], async_op=True).wait()
    assert values(out) == [[0, 0], ALL[before, :2, 1].tolist(), ALL[before, 1].tolist()]


@case
def out_of_place_reductions_make_no_copy(comm):
    x, everywhere, at_root = gpu(ALL[comm.rank]), blank(N, 2), blank(N, 2)
    before = standin.count("memcpy"), standin.count("kernel")
    comm.all_reduce(x, out=everywhere)
    comm.reduce(x, "sum", 1, out=at_root if comm.rank == 1 else None)
    assert (standin.count("memcpy"), standin.count("kernel")) == before
    assert np.array_equal(values(everywhere), ALL.sum(0))
    assert np.array_equal(values(at_root), ALL.sum(0) * (comm.rank == 1))


@case
def new_streams_are_new(comm):
    import torch

    adapter = _arrays.adapter_named("torch")
    ours = {adapter.new_stream(comm.device) for _ in range(40)}
    pool = {torch.cuda.Stream().cuda_stream for _ in range(40)}
    assert len(ours) == 40 and not ours & pool


@case
def a_tensor_may_be_dropped_at_once(comm):
    """The allocator hands its memory out again, and the stand-in finds any race for it."""
    import torch

    side = torch.cuda.Stream()
    for stream in (torch.cuda.default_stream(), side):
        with torch.cuda.stream(stream):
            first = comm.all_gather(torch.full((2,), 1.0, device="cuda"))
            work = comm.all_gather(torch.full((2,), 2.0, device="cuda"), async_op=True)
            torch.full((2,), 3.0, device="cuda")
            second = work.wait()
            del work
            torch.full((2,), 4.0, device="cuda")
            assert (values(first), values(second)) == ([[1, 1]] * N, [[2, 2]] * N)


@native_case
def an_early_receive_does_not_stall_the_stream(comm):
    import torch

    def message(value):
        if comm.rank == 0:
            return comm.irecv(blank(1), 1)
        return comm.isend(gpu([value]), 0) if comm.rank == 1 else None

    if work := message(1):  # the first one connects
        work.wait()
    torch.cuda.synchronize()
    if comm.rank == 0:
        work = message(None)
        torch.ones(4, device="cuda")
        try:
            eventually(torch.cuda.current_stream().query)
        finally:
            (folder() / "computed").touch()
        assert values(work.wait()) == [2]
    elif comm.rank == 1:
        eventually((folder() / "computed").exists)
        message(2).wait()


@native_case
def memory_does_not_grow_with_the_lead_of_the_host(comm):
    import torch

    x, flag = blank(1024), folder() / "ahead"
    values(comm.all_gather(x))
    if comm.rank == 1:
        eventually(flag.exists)
    before = torch.cuda.memory_allocated()
    for _ in range(200):
        comm.all_gather(x)
    grown = torch.cuda.memory_allocated() - before
    if comm.rank == 0:
        flag.touch()
    torch.cuda.synchronize()
    assert grown <= 2 * N * x.nbytes


@native_case
def what_nccl_lacks_is_made_up_for(comm):
    for dtype, op, native, expected in [
        ("float16", "avg", True, 2),
        ("uint32", "sum", True, 6),
        ("int16", "sum", False, 6),
        ("uint16", "max", False, 3),
    ]:
        x = _arrays.from_numpy(np.array([comm.rank + 1], dtype), "torch", comm.device)
        assert _arrays.to_numpy(comm.all_reduce(x, op)).item() == expected
        assert (_introspect.last_path(comm) == "native") == native


@native_case
def other_gpus_are_left_alone(comm):
    assert standin.contexts() == [comm.rank]


def job(allocator):
    import torch

    assert torch.cuda.get_allocator_backend() == allocator
    return cuda_job.on_own_communicators(case | (native_case if allocator == "native" else {}))


@pytest.mark.parametrize(
    ("allocator", "name"),
    [("native", name) for name in case | native_case]
    + [("cudaMallocAsync", name) for name in case],
)
def test(allocator, name):
    outcomes = cuda_job.shared(job, N, allocator, PYTORCH_CUDA_ALLOC_CONF=f"backend:{allocator}")
    cuda_job.assert_passed(name, outcomes)
