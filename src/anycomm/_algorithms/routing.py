"""The steps of a collective that a driver doesn't give to the backend as it is."""

from collections.abc import Callable

from anycomm._algorithms import moving, reducing
from anycomm._core.drivers import Context
from anycomm.plugin import Buffer
from anycomm.plugin._backend import Stepping

GENERIC: dict[str, Callable[..., Stepping[None]]] = {
    "barrier": moving.barrier,
    "all_gather": moving.all_gather,
    "all_to_all": moving.all_to_all,
    "broadcast": moving.broadcast,
    "gather": moving.gather,
    "scatter": moving.scatter,
    "all_reduce": reducing.all_reduce,
    "reduce_scatter": reducing.reduce_scatter,
    "reduce": reducing.reduce,
}


def generic(ctx: Context, op: str, *arguments: object) -> Stepping[None]:
    """The algorithm on `post`. It takes the arguments of the Backend method of that name."""
    return GENERIC[op](ctx, *arguments)


def average(
    ctx: Context, op: str, x: Buffer, out: Buffer | None, reduction: str, root: int = -1
) -> Stepping[None]:
    """The backend's own sum, divided by the number of ranks."""
    yield ctx.collective(op, x, out, "sum", root)
    if out is not None:
        yield from reducing.divide(ctx, out, out)
