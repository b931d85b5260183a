"""Each operation as a user of mpi4py would write it, for benchmarks."""

from collections.abc import Callable
from functools import partial
from typing import Any

from anycomm.plugin import Buffer
from anycomm_mpi._types import MPI, OPS, TYPES


def baseline(
    comm: Any, op: str, x: Any, out: Buffer | None, reduction: str, root: int
) -> Callable[[], object] | None:
    if op.endswith("_object"):
        return {
            "all_gather_object": partial(comm.allgather, x),
            "broadcast_object": partial(comm.bcast, x, root),
            "gather_object": partial(comm.gather, x, root),
            "scatter_object": partial(comm.scatter, x, root),
        }.get(op)
    if op == "barrier":
        return partial(comm.Barrier)
    kind = MPI.BYTE
    if "reduce" in op:
        kind = TYPES.get((out if x is None else x).dtype)  # type: ignore[union-attr]
        if kind is None or reduction not in OPS:
            return None
    source, target = (
        data and (MPI.buffer.fromaddress(data.address, data.nbytes), kind) for data in (x, out)
    )
    if x and out and 0 <= x.address - out.address < out.nbytes and op != "recv":
        source = MPI.IN_PLACE
    if op == "reduce_scatter" and out and 0 <= out.address - x.address < x.nbytes:
        return None  # MPI's in-place form leaves the result in the first row
    how = OPS.get(reduction)
    after, before = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
    return {
        "all_gather": partial(comm.Allgather, source, target),
        "all_to_all": partial(comm.Alltoall, source, target),
        "broadcast": partial(comm.Bcast, target or source, root),
        "gather": partial(comm.Gather, source, target, root),
        "scatter": partial(comm.Scatter, source, target, root),
        "all_reduce": partial(
            comm.Allreduce, source if out else MPI.IN_PLACE, target or source, how
        ),
        "reduce": partial(comm.Reduce, source, target, how, root),
        "reduce_scatter": partial(comm.Reduce_scatter_block, source, target, how),
        "send": partial(comm.Send, source, root),
        "recv": partial(comm.Recv, target, root),
        "sendrecv": partial(comm.Sendrecv, source, after, 0, target, before),
    }.get(op)
