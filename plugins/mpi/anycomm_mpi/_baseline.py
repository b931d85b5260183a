"""Each operation as a user of mpi4py would write it, for benchmarks."""

from collections.abc import Callable
from functools import partial
from typing import Any

from anycomm.plugin import Buffer
from anycomm_mpi import _library

_REDUCED = ("int32", "int64", "uint32", "uint64", "float32", "float64")


def baseline(
    comm: Any, op: str, x: Any, out: Buffer | None, reduction: str, root: int
) -> Callable[[], object] | None:
    MPI = _library.start()
    if op.endswith("_object"):
        return {
            "all_gather_object": partial(comm.allgather, x),
            "broadcast_object": partial(comm.bcast, x, root),
            "gather_object": partial(comm.gather, x, root),
            "scatter_object": partial(comm.scatter, x, root),
        }.get(op)
    if op == "barrier":
        return partial(comm.Barrier)
    any_buffer = x or out
    reduces = op in ("all_reduce", "reduce", "reduce_scatter")
    if reduces and (any_buffer.dtype not in _REDUCED or reduction == "avg"):
        return None
    kind = getattr(MPI, f"{any_buffer.dtype.upper()}_T", None) if reduces else MPI.BYTE
    kind = {"float32": MPI.FLOAT, "float64": MPI.DOUBLE}.get(any_buffer.dtype * reduces, kind)
    source, target = (
        data and (MPI.buffer.fromaddress(data.address, data.nbytes), kind) for data in (x, out)
    )
    if x and out and 0 <= x.address - out.address < out.nbytes and op != "recv":
        source = MPI.IN_PLACE
    if op == "reduce_scatter" and out and 0 <= out.address - x.address < x.nbytes:
        source, target = MPI.IN_PLACE, (MPI.buffer.fromaddress(x.address, x.nbytes), kind)
    how = getattr(MPI, reduction.upper(), None)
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
