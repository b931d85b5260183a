"""The table of fixed-shape operations, which conformance and the benchmark both read.

A *block* is the unit of data: one rank's input to an all_gather, or one row of an all_to_all.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Shape = tuple[int, ...]


@dataclass(frozen=True)
class Where:
    """The arguments of a call that are not arrays, as one rank sees them."""

    rank: int
    size: int
    reduction: str = "sum"
    root: int = 0


def reduced(inputs: Sequence[Array], reduction: str) -> Array:
    """The reference reduction: integers wrap, and floats are rounded once, from double."""
    stack = np.stack(inputs)
    dtype = stack.dtype
    if dtype.kind not in "biu":
        stack = stack.astype(np.complex128 if dtype.kind == "c" else np.float64)
    ufunc = {"prod": np.multiply, "min": np.minimum, "max": np.maximum}.get(reduction, np.add)
    with np.errstate(all="ignore"):
        total = ufunc.reduce(stack, axis=0, dtype=stack.dtype)
        return np.asarray(total / len(inputs) if reduction == "avg" else total).astype(dtype)


@dataclass(frozen=True)
class Operation:
    name: str
    call: Callable[..., Any]
    """`call(comm, x, out, where, **options)`; options are `async_op` and `timeout`."""
    oracle: Callable[[Sequence[Array], Where], Array]
    """The result on a rank that has one, from every rank's input."""
    bus_factor: Callable[[int], float]
    stacked_input: bool = False
    stacked_output: bool = False
    root_input: bool = False
    """Only the root's input counts."""
    root_output: bool = False
    """Only the root has a result."""
    reduces: bool = False
    rooted: bool = False
    in_place: bool = False
    """It has no `out`: the result replaces `x`."""

    def input_shape(self, block: Shape, size: int) -> Shape:
        return (size, *block) if self.stacked_input else block

    def output_shape(self, block: Shape, size: int) -> Shape:
        return (size, *block) if self.stacked_output else block

    def blocks(self, size: int) -> int:
        """The number of blocks in S, nccl-tests' name for the size that bandwidth is based on."""
        return size if self.stacked_input or self.stacked_output else 1

    def expected(self, inputs: Sequence[Array], where: Where) -> Array | None:
        if self.root_output and where.rank != where.root:
            return None
        return np.asarray(self.oracle(inputs, where))


def _others(size: int) -> float:
    return (size - 1) / size


def _shift(comm: Any, x: Any, out: Any, at: Where, **options: Any) -> Any:
    return comm.exchange(
        [(x, (at.rank + 1) % at.size)], [(out, (at.rank - 1) % at.size)], **options
    )


_ROWS = (
    Operation(
        "all_gather",
        lambda comm, x, out, at, **kw: comm.all_gather(x, out=out, **kw),
        lambda xs, at: np.stack(xs),
        _others,
        stacked_output=True,
    ),
    Operation(
        "all_reduce",
        lambda comm, x, out, at, **kw: comm.all_reduce(x, at.reduction, out=out, **kw),
        lambda xs, at: reduced(xs, at.reduction),
        lambda size: 2 * _others(size),
        reduces=True,
    ),
    Operation(
        "reduce_scatter",
        lambda comm, x, out, at, **kw: comm.reduce_scatter(x, at.reduction, out=out, **kw),
        lambda xs, at: reduced([x[at.rank] for x in xs], at.reduction),
        _others,
        stacked_input=True,
        reduces=True,
    ),
    Operation(
        "all_to_all",
        lambda comm, x, out, at, **kw: comm.all_to_all(x, out=out, **kw),
        lambda xs, at: np.stack([x[at.rank] for x in xs]),
        _others,
        stacked_input=True,
        stacked_output=True,
    ),
    Operation(
        "broadcast",
        lambda comm, x, out, at, **kw: comm.broadcast(x, at.root, **kw),
        lambda xs, at: xs[at.root],
        lambda size: 1.0,
        root_input=True,
        rooted=True,
        in_place=True,
    ),
    Operation(
        "reduce",
        lambda comm, x, out, at, **kw: comm.reduce(x, at.reduction, at.root, out=out, **kw),
        lambda xs, at: reduced(xs, at.reduction),
        lambda size: 1.0,
        root_output=True,
        reduces=True,
        rooted=True,
    ),
    Operation(
        "gather",
        lambda comm, x, out, at, **kw: comm.gather(x, at.root, out=out, **kw),
        lambda xs, at: np.stack(xs),
        _others,
        stacked_output=True,
        root_output=True,
        rooted=True,
    ),
    Operation(
        "scatter",
        lambda comm, x, out, at, **kw: comm.scatter(
            x if at.rank == at.root else None, at.root, out=out, **kw
        ),
        lambda xs, at: xs[at.root][at.rank],
        _others,
        stacked_input=True,
        root_input=True,
        rooted=True,
    ),
    Operation("sendrecv", _shift, lambda xs, at: xs[at.rank - 1], lambda size: 1.0),
)

OPERATIONS = {operation.name: operation for operation in _ROWS}
