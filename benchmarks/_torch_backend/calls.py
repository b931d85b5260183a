"""Each of torch.distributed's calls, on two ranks.

A function takes this rank's tensor, and gives the call and the tensors that hold its result.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional

Made = tuple[Callable[[], object], list[Any]]

_all_gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter_single = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def _halves(x: Any) -> list[Any]:
    return [half.clone() for half in x.chunk(2)]


def _on_root(tensors: list[Any]) -> list[Any]:
    return tensors if dist.get_rank() == 0 else []


def all_reduce(x: Any) -> Made:
    return partial(dist.all_reduce, x), [x]


def all_reduce_async(x: Any) -> Made:
    return lambda: dist.all_reduce(x, async_op=True).wait(), [x]


def all_reduce_future(x: Any) -> Made:
    return lambda: dist.all_reduce(x, async_op=True).get_future().wait(), [x]


def all_reduce_bitwise(x: Any) -> Made:
    bits = x.int()
    return partial(dist.all_reduce, bits, dist.ReduceOp.BOR), [bits]


def all_reduce_transposed(x: Any) -> Made:
    return all_reduce(x.view(1 << len(x).bit_length() // 2, -1).t())


def all_reduce_sparse(x: Any) -> Made:
    """Rows of an embedding's gradient."""
    values = x.view(-1, min(len(x), 64))
    rows = 2 * torch.arange(len(values))[None]
    shape = (2 * len(values), values.shape[1])
    return all_reduce(torch.sparse_coo_tensor(rows, values, shape, check_invariants=True))


def all_reduce_coalesced(x: Any) -> Made:
    parts = _halves(x)
    return partial(dist.all_reduce_coalesced, parts), parts


def all_reduce_functional(x: Any) -> Made:
    out = torch.zeros_like(x)
    return lambda: out.copy_(functional.all_reduce(x, "sum", dist.group.WORLD).wait()), [out]


def broadcast(x: Any) -> Made:
    return partial(dist.broadcast, x, 0), [x]


def reduce(x: Any) -> Made:
    return partial(dist.reduce, x, 0), _on_root([x])


def all_gather(x: Any) -> Made:
    out = _halves(x)
    return partial(dist.all_gather, out, _halves(x)[0]), out


def all_gather_single(x: Any) -> Made:
    return partial(_all_gather_single, x, _halves(x)[0]), [x]


def all_gather_object(x: Any) -> Made:
    return partial(dist.all_gather_object, [None, None], x.numpy().tobytes()), []


def gather(x: Any) -> Made:
    out = _on_root(_halves(x))
    return partial(dist.gather, _halves(x)[0], out, 0), out


def scatter(x: Any) -> Made:
    out = _halves(x)[0]
    return partial(dist.scatter, out, _on_root(_halves(x)), 0), [out]


def reduce_scatter(x: Any) -> Made:
    out = _halves(x)[0]
    return partial(dist.reduce_scatter, out, _halves(x)), [out]


def reduce_scatter_single(x: Any) -> Made:
    out = _halves(x)[0]
    return partial(_reduce_scatter_single, out, x), [out]


def all_to_all(x: Any) -> Made:
    out = _halves(x)
    return partial(dist.all_to_all, out, _halves(x)), out


def all_to_all_single(x: Any) -> Made:
    out = torch.zeros_like(x)
    return partial(dist.all_to_all_single, out, x), [out]


def all_to_all_uneven(x: Any) -> Made:
    sizes = [len(x) // 4, len(x) - len(x) // 4]
    arriving = [sizes[dist.get_rank()]] * 2
    out = torch.zeros(sum(arriving))
    return partial(dist.all_to_all_single, out, x, arriving, sizes), [out]


def _round_trip(x: Any, tag: int, any_source: bool) -> Made:
    peer = 1 - dist.get_rank()
    send = partial(dist.send, x, peer, tag=tag)
    receive = partial(dist.recv, x, None if any_source else peer, tag=tag)
    first, second = (send, receive) if peer else (receive, send)
    return lambda: (first(), second()), [x]


def round_trip(x: Any) -> Made:
    return _round_trip(x, 0, False)


def round_trip_tagged(x: Any) -> Made:
    return _round_trip(x, 7, False)


def round_trip_any_source(x: Any) -> Made:
    return _round_trip(x, 0, True)


def batch_isend_irecv(x: Any) -> Made:
    out, peer = torch.zeros_like(x), 1 - dist.get_rank()
    both = [dist.P2POp(dist.irecv, out, peer), dist.P2POp(dist.isend, x, peer)]
    return lambda: [work.wait() for work in dist.batch_isend_irecv(both)], [out]


def barrier(x: Any) -> Made:
    return dist.barrier, []


def monitored_barrier(x: Any) -> Made:
    return dist.monitored_barrier, []


def new_group(x: Any) -> Made:
    def make_and_destroy() -> None:
        group = dist.new_group()
        dist.barrier(group)  # Gloo fails if a rank leaves while another is connecting
        dist.destroy_process_group(group)

    return make_and_destroy, []
