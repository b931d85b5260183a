"""Calls on torch.distributed. Each takes the call's keywords, and gives its work and results."""

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed.distributed_c10d import _coalescing_manager

all_gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter_single = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def data(*shape, dtype=torch.float32):
    count = torch.Size(shape).numel()
    return (torch.arange(count) + 1 + 10 * dist.get_rank()).to(dtype).reshape(shape)


def slots(*shape):
    return [torch.zeros(shape) for _ in range(dist.get_world_size())]


def all_reduce(**how):
    return dist.all_reduce(x := data(5), **how), x


def all_reduce_max(**how):
    return dist.all_reduce(x := data(2, 3, dtype=torch.int64), dist.ReduceOp.MAX, **how), x


def all_reduce_product(**how):
    return dist.all_reduce(x := data(2), dist.ReduceOp.PRODUCT, **how), x


def all_reduce_min_of_bool(**how):
    return dist.all_reduce(x := data(20) > 11, dist.ReduceOp.MIN, **how), x


def all_reduce_avg(**how):
    return dist.all_reduce(x := data(4), dist.ReduceOp.AVG, **how), x


def all_reduce_complex(**how):
    return dist.all_reduce(x := data(2, dtype=torch.complex64) * 1j, **how), x


def all_reduce_transposed(**how):
    return dist.all_reduce(x := data(2, 3).t(), **how), x


def all_reduce_shapes_that_differ(**how):
    return dist.all_reduce(x := data(*[1] * dist.get_rank()), **how), x


def all_reduce_parameter(**how):
    return dist.all_reduce(x := torch.nn.Parameter(data(2, 2)), **how), x


def all_reduce_empty(**how):
    return dist.all_reduce(x := data(0, 2), **how), x


def broadcast(**how):
    return dist.broadcast(x := data(2, 3).t(), 1, **how), x


def reduce(**how):
    work = dist.reduce(x := data(2, 2), 1, **how)
    return work, x if dist.get_rank() == 1 else []


def all_gather(**how):
    return dist.all_gather(out := slots(2, 2), data(2, 2), **how), out


def all_gather_concatenated(**how):
    return all_gather_single(out := torch.zeros(6, 2), data(2, 2), **how), out


def all_gather_in_place(**how):
    out = data(3, 2)
    return all_gather_single(out.view(-1), out[dist.get_rank()], **how), out


def gather(**how):
    out = slots(2) if dist.get_rank() == 2 else []
    return dist.gather(data(2), out, 2, **how), out


def scatter(**how):
    parts = list(data(3, 2, 2)) if dist.get_rank() == 2 else None
    return dist.scatter(out := torch.zeros(2, 2), parts, 2, **how), out


def reduce_scatter(**how):
    return dist.reduce_scatter(out := torch.zeros(2), list(data(3, 2)), **how), out


def reduce_scatter_uneven(**how):
    out = torch.zeros(dist.get_rank() + 1)
    return dist.reduce_scatter(out, list(data(6).split([1, 2, 3])), **how), out


def reduce_scatter_concatenated(**how):
    return reduce_scatter_single(out := torch.zeros(2, 2), data(6, 2), **how), out


def all_to_all(**how):
    return dist.all_to_all(out := slots(2), list(data(3, 2)), **how), out


def all_to_all_single(**how):
    return dist.all_to_all_single(out := torch.zeros(6, 2), data(6, 2), **how), out


def all_to_all_single_uneven(**how):
    rank = dist.get_rank()
    out = torch.zeros(3 * rank, 2)
    return dist.all_to_all_single(out, data(3, 2), [rank] * 3, [0, 1, 2], **how), out


def barrier(**how):
    return dist.barrier(**how), []


def coalesced(group, async_op):
    tensors = [data(2), data(3, 2)]
    with _coalescing_manager(group, async_ops=async_op) as manager:
        for tensor in tensors:
            dist.all_reduce(tensor, group=group)
    return manager, tensors


def all_gather_coalesced(**how):
    out = [list(pair) for pair in zip(slots(2), slots(3), strict=True)]
    return dist.all_gather_coalesced(out, [data(2), data(3)], **how), out


def functional_collectives(group, async_op):
    return None, [
        functional.wait_tensor(result) + 0
        for result in (
            functional.all_reduce(data(3), "sum", group),
            functional.all_gather_tensor(data(2), 0, group),
            functional.reduce_scatter_tensor(data(6), "sum", 0, group),
            functional.all_to_all_single(data(3), None, None, group),
            functional.broadcast(data(3), 1, group),
        )
    ]


def objects(group, async_op):
    rank = dist.get_rank()
    everyone, at_root, told, share, got = [None] * 3, [None] * 3, [rank, "x"], [None], [None]
    dist.all_gather_object(everyone, {"rank": "r" * rank}, group)
    dist.gather_object(rank, at_root if rank == 1 else None, 1, group)
    dist.broadcast_object_list(told, 2, group)
    dist.scatter_object_list(share, ["a", "bb", "ccc"], 0, group)
    if rank == 0:
        dist.send_object_list(["sent"], 2, group)
    elif rank == 2:
        dist.recv_object_list(got, 0, group)
    return None, [everyone, at_root, told, share, got]


def send_and_recv(group, async_op):
    x, rank = data(2, 3), dist.get_rank()
    if rank == 0:
        dist.send(x.view(6), 1, group)
    return None, [x, dist.recv(x, 0, group) if rank == 1 else None]


def batch_isend_irecv(group, async_op):
    rank, out = dist.get_rank(), torch.zeros(1 << 19)  # too large for a send to finish alone
    send = dist.P2POp(dist.isend, data(1 << 19), (rank + 1) % 3, group)
    for work in dist.batch_isend_irecv([send, dist.P2POp(dist.irecv, out, (rank - 1) % 3, group)]):
        work.wait()
    return None, out[::100_000]
