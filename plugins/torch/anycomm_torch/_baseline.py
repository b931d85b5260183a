"""torch.distributed's own calls on a backend's group, for benchmarks."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from anycomm.plugin import Buffer, Device
from anycomm_torch._arrays import tensor_of
from anycomm_torch._options import REDUCE_OPS

Call = Callable[[], object]

REDUCIBLE = {"int8", "uint8", "int32", "int64", "float16", "bfloat16", "float32", "float64"}
"""The dtypes in which both Gloo and NCCL, through torch, reduce."""

# torch 2.13 renamed these, and warns on the old names.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def as_process_group(library: Any, kind: str, device: Device) -> Any:
    """The object that torch.distributed's functions take, unknown to the rest of the program."""
    group = dist.ProcessGroup(dist.HashStore(), library.rank(), library.size())
    backend_type = getattr(dist.ProcessGroup.BackendType, kind)
    group._set_default_backend(backend_type)
    group._register_backend(torch.device(device.kind), backend_type, library)
    if device != "cpu":
        group.bound_device_id = torch.device(str(device))
    return group


def object_call(group: Any, op: str, obj: Any, root: int) -> Call | None:
    slots = [None] * group.size()
    at_root = group.rank() == root
    calls: dict[str, Call] = {
        "all_gather_object": lambda: dist.all_gather_object(slots, obj, group),
        "broadcast_object": lambda: dist.broadcast_object_list([obj], group=group, group_src=root),
        "gather_object": lambda: dist.gather_object(
            obj, slots if at_root else None, group=group, group_dst=root
        ),
        "scatter_object": lambda: dist.scatter_object_list(
            [None], obj if at_root else None, group=group, group_src=root
        ),
        "send_object": lambda: dist.send_object_list([obj], group=group, group_dst=root),
        "recv_object": lambda: _recv_object(group, root),
    }
    return calls.get(op)


def array_call(
    group: Any, op: str, source: Buffer | None, target: Buffer | None, reduction: str, root: int
) -> Call | None:
    buffers = [buffer for buffer in (source, target) if buffer is not None]
    if any(not buffer.nbytes for buffer in buffers):
        return None
    dtype = buffers[0].dtype if buffers else "uint8"
    if dtype not in REDUCIBLE:
        if "reduce" in op:
            return None
        dtype = "uint8"
    x, out = (None if buffer is None else tensor_of(buffer, dtype) for buffer in (source, target))
    rank, size = group.rank(), group.size()
    match op:
        case "barrier":
            return partial(dist.barrier, group)
        case "all_gather":
            return partial(_all_gather, out, x, group)
        case "all_to_all":
            return partial(dist.all_to_all_single, out, x, group=group)
        case "broadcast":
            return partial(dist.broadcast, out if x is None else x, group=group, group_src=root)
        case "gather":
            return partial(dist.gather, x, _rows(out, group, root), group=group, group_dst=root)
        case "scatter":
            return partial(dist.scatter, out, _rows(x, group, root), group=group, group_src=root)
        case "reduce_scatter":
            return partial(_reduce_scatter, out, x, REDUCE_OPS[reduction], group)
        case "all_reduce":
            return _in_place(dist.all_reduce, x, out, op=REDUCE_OPS[reduction], group=group)
        case "reduce":
            if rank != root:
                out = torch.empty_like(x)  # Gloo overwrites what it is given
            how = {"op": REDUCE_OPS[reduction], "group": group, "group_dst": root}
            return _in_place(dist.reduce, x, out, **how)
        case "send":
            return partial(dist.send, x, group=group, group_dst=root)
        case "recv":
            into = x if out is None else out
            return lambda: dist.irecv(into, group=group, group_src=root).wait()
        case "sendrecv":
            return partial(_shift, group, x, out, (rank + 1) % size, (rank - 1) % size)
    return None


def _recv_object(group: Any, src: int) -> None:
    # torch looks up the sender's global rank, in a table that must not keep this group.
    table = dist.distributed_c10d._world.pg_group_ranks
    table[group] = {src: src}
    try:
        dist.recv_object_list([None], group=group, group_src=src)
    finally:
        del table[group]


def _rows(tensor: Any, group: Any, root: int) -> list[Any] | None:
    return list(tensor.chunk(group.size())) if group.rank() == root else None


def _in_place(function: Callable[..., object], x: Any, out: Any, **how: object) -> Call:
    if out is None or out.data_ptr() == x.data_ptr():
        return partial(function, x, **how)
    return lambda: function(out.copy_(x), **how)


def _shift(group: Any, x: Any, out: Any, dst: int, src: int) -> None:
    # What batch_isend_irecv does; that itself needs a default group, to look up global ranks.
    if x.is_cuda:
        group._start_coalescing(x.device)
    works = [group.recv([out], src, 0), group.send([x], dst, 0)]
    for work in [group._end_coalescing(x.device)] if x.is_cuda else works:
        work.wait()
