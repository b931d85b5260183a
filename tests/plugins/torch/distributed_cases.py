"""Calls on torch.distributed. Each takes the call's keywords, and gives its work and results."""

from concurrent.futures import ThreadPoolExecutor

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


def all_reduce_band(**how):
    return dist.all_reduce(x := data(9, dtype=torch.int64) * 7, dist.ReduceOp.BAND, **how), x


def all_reduce_bor_of_many(**how):
    work = dist.all_reduce(x := data(100_001, dtype=torch.int32), dist.ReduceOp.BOR, **how)
    return work, x[::1000]


def reduce_bxor(**how):
    work = dist.reduce(x := data(5, dtype=torch.uint8), 1, dist.ReduceOp.BXOR, **how)
    return work, x if dist.get_rank() == 1 else []


def all_reduce_bxor_of_bool(**how):
    return dist.all_reduce(x := data(20) > 11, dist.ReduceOp.BXOR, **how), x


def all_reduce_sparse(**how):
    rows = [[dist.get_rank(), 3, 3][: 3 * min(dist.get_rank(), 1)]]
    x = torch.sparse_coo_tensor(rows, data(len(rows[0]), 2), (5, 2), check_invariants=True)
    return dist.all_reduce(x, **how), x


def all_gather_of_a_dtype_that_anycomm_lacks(**how):
    out, x = torch.zeros(6, dtype=torch.half), data(2, dtype=torch.half)
    return dist.all_gather(list(out.view(torch.chalf).split(1)), x.view(torch.chalf), **how), out


def gather_of_many(**how):
    out = slots(40_000) if dist.get_rank() == 1 else []
    return dist.gather(data(40_000), out, 1, **how), [each[::5000] for each in out]


def scatter_of_many(**how):
    parts = list(data(3, 40_000)) if dist.get_rank() == 2 else None
    return dist.scatter(out := torch.zeros(40_000), parts, 2, **how), out[::5000]


def all_to_all_single_spelt_out_by_one_rank(**how):
    sizes, out = [500] * 3 if dist.get_rank() == 1 else None, torch.zeros(1500)
    return dist.all_to_all_single(out, data(1500), sizes, sizes, **how), out[::50]


def all_to_all_single_of_short_and_long_parts(**how):
    sizes = [1, 70_000, 0]
    out = torch.zeros(3 * sizes[dist.get_rank()])
    work = dist.all_to_all_single(out, data(70_001), [len(out) // 3] * 3, sizes, **how)
    return work, out[::999]


def barrier_completes_what_is_before_it(group, async_op):
    column, out, works = data(3, 2).t(), slots(2), []
    works.append(dist.all_reduce(column, group=group, async_op=True))
    works.append(dist.all_gather(out, data(2), group, async_op=True))
    if work := dist.barrier(group, async_op):
        work.wait()
    return None, [column.clone(), torch.stack(out)]


def monitored_barrier(group, async_op):
    return dist.monitored_barrier(group, wait_all_ranks=async_op), []


def broadcast_between_forward_and_backward(group, async_op):
    weight, x = torch.nn.Parameter(torch.ones(2)), data(2).requires_grad_()
    loss = (weight * x).sum()
    dist.broadcast(weight, 0, group)
    loss.backward()
    return None, x.grad


def tags_received_in_another_order(group, async_op):
    rank, tags = dist.get_rank(), [7, 0, 3, 7, 1 << 30]
    sends = [dist.isend(data(2) * at, (rank + 1) % 3, group, tag) for at, tag in enumerate(tags)]
    out = torch.zeros(5, 2)
    for at in (4, 2, 1, 0, 3):
        dist.recv(out[at], (rank - 1) % 3, group, tags[at])
    return None, [out, [work.wait() for work in sends]]


def receive_from_any_rank(group, async_op):
    got = {}
    for tag in (0, 5):
        if dist.get_rank():
            dist.send(data(2) + tag, 0, group, tag)
        else:
            for x in torch.zeros(2, 2):
                got[tag, dist.recv(x, None, group, tag)] = x.tolist()
        dist.barrier(group)
    return None, sorted(got.items())


def receive_while_another_thread_sends(group, async_op):
    rank, inbox = dist.get_rank(), torch.zeros(20, 30_000)
    with ThreadPoolExecutor(1) as pool:
        senders = pool.submit(lambda: [dist.recv(x, (rank - 1) % 3, group) for x in inbox])
        for step in range(20):
            dist.send(data(30_000) + step, (rank + 1) % 3, group)
    return None, [senders.result(), inbox[:, -1]]


def the_groups_own_methods(group, async_op):
    rank, op = dist.get_rank(), dist.ReduceOp.MAX
    one, pair, told, reduced = data(2), [data(2), data(2) * 2], data(2), data(2)
    everyone, at_root, share, swapped = slots(2), slots(2), data(2), data(3)
    group.allreduce(one).wait()
    group.allreduce([one], op).wait()
    group.allreduce(tensor=one, op=op).wait()
    group.allreduce(pair).wait()
    group.allreduce_coalesced(pair).wait()
    group.broadcast(told, 1).wait()
    group.broadcast([told]).wait()
    group.reduce(reduced, 0, op).wait()
    group.allgather(everyone, data(2)).wait()
    group.allgather([everyone], [data(2)]).wait()
    group.gather(at_root if rank == 2 else [], data(2), 2).wait()
    group.scatter(share, list(data(3, 2)) if rank == 1 else [], 1).wait()
    group.alltoall_base(swapped, data(3), [], []).wait()
    group.barrier().wait()
    return None, [one, pair, told, reduced if rank == 0 else [], everyone, at_root, share, swapped]


def results_of_work(group, async_op):
    works = [
        dist.all_reduce(data(2), group=group, async_op=True),
        dist.broadcast(data(2), 1, group, async_op=True),
        dist.all_gather(slots(2), data(2), group, async_op=True),
    ]
    return None, [[w.get_future().wait(), w.wait(), w.result(), w.is_completed()] for w in works]
