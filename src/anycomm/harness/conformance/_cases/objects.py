"""Uneven arrays, and objects."""

from collections.abc import Callable
from typing import Any

import numpy as np

from anycomm import _arrays
from anycomm.harness.conformance._cases.collectives import KIB, MIB, roots
from anycomm.harness.conformance._catalog import rule
from anycomm.harness.conformance._trial import Trial
from anycomm.harness.operations import Shape

CALLS = ("all_gather_object", "broadcast_object", "gather_object", "scatter_object", "send_object")
UNEVEN: dict[str, Callable[[int], Shape]] = {
    "lengths": lambda i: (1 + 3 * i, 2),
    "dimensions": lambda i: ((), (4,), (2, 3, 1), (1, 5))[i % 4],
    "some_empty": lambda i: (5 * (i % 2), 3),
    "all_empty": lambda i: (0, i),
    "skewed": lambda i: (300 * KIB + 1 if i == 1 else 3,),
}


def gather_uneven(t: Trial, shape_of: Callable[[int], Shape], dtype: str = "int32") -> None:
    draw = t.source()
    inputs = [draw(rank, shape_of(rank), dtype) for rank in t.ranks]
    mine = t.guarded(inputs[t.rank])
    t.doing(f"all_gather_v({mine}) on {t.framework} arrays")
    _each_matches(t, t.comm.all_gather_v(mine.array), inputs)
    t.holds(mine, "the input")


def swap_uneven(t: Trial, shape_of: Callable[[int], Shape], dtype: str = "int32") -> None:
    draw = t.source()

    def part(src: int, dst: int) -> Any:
        return draw(src * t.size + dst, shape_of(2 * src + dst), dtype)

    parts = [t.guarded(part(t.rank, dst)) for dst in t.ranks]
    t.doing(f"all_to_all_v([{', '.join(map(str, parts)):.100}]) on {t.framework} arrays")
    got = t.comm.all_to_all_v([guarded.array for guarded in parts])
    _each_matches(t, got, [part(src, t.rank) for src in t.ranks])
    for guarded in parts:
        t.holds(guarded, "an input")


def _each_matches(t: Trial, got: Any, expected: list[Any]) -> None:
    if t.require(
        isinstance(got, list) and len(got) == t.size, "it gave no list of one item a rank"
    ):
        for rank in t.ranks:
            t.matches(got[rank], expected[rank], f"item {rank}")


def deliver(
    t: Trial, call: str, make: Callable[[int, int], Any], root: int = 0, **options: Any
) -> list[tuple[Any, int, int]]:
    """Make one object call. Gives what arrived, each with the arguments of `make` that made it."""
    comm, rank = t.comm, t.rank
    t.doing(f"{call}({', '.join([f'root={root}', *(f'{k}={v!r}' for k, v in options.items())])})")
    if call == "broadcast_object":
        got = comm.broadcast_object(make(root, 0) if rank == root else None, root, **options)
        return [(got, root, 0)]
    if call == "scatter_object":
        parts = [make(root, dst) for dst in t.ranks] if rank == root else None
        return [(comm.scatter_object(parts, root, **options), root, rank)]
    if call == "send_object":
        dst = (root + 1) % t.size
        if rank == root != dst:
            comm.send_object(make(root, dst), dst)
        return [(comm.recv_object(root, **options), root, dst)] if rank == dst != root else []
    if call == "all_gather_object":
        got = comm.all_gather_object(make(rank, 0), **options)
    else:
        got = comm.gather_object(make(rank, 0), root, **options)
        if rank != root:
            t.equal(got, None)
            return []
    t.require(isinstance(got, list) and len(got) == t.size, "it gave no list of one item a rank")
    return [(item, src, 0) for src, item in enumerate(got)]


def deliver_plain(t: Trial, call: str, make: Callable[[int, int], Any], root: int = 0) -> None:
    for got, src, dst in deliver(t, call, make, root):
        t.equal(got, make(src, dst), f"the object from rank {src}")


def deliver_arrays(t: Trial, call: str, into: Trial | None = None, count: int = 67) -> None:
    """Objects that hold arrays of the framework of `t`, rebuilt in that of `into` if given."""
    draw = t.source()
    kinds = (((count,), "float32"), ((2, 3), "bfloat16"), ((), "int64"), ((0, 2), "bool"))
    kept = [kind for kind in kinds if kind[1] in t.dtypes and kind[1] in (into or t).dtypes]

    def contents(src: int, dst: int) -> list[Any]:
        return [draw(src * t.size + dst, shape, dtype) for shape, dtype in kept]

    def make(src: int, dst: int) -> Any:
        arrays = [_arrays.from_numpy(x, t.framework, t.comm.device) for x in contents(src, dst)]
        return {"from": src, "arrays": arrays}

    options = {"arrays": into.framework} if into else {}
    device = "cpu" if into and into.framework == "numpy" else None
    for got, src, dst in deliver(t, call, make, t.last, **options):
        t.equal(got["from"], src, "the sender named in the object")
        for array, expected in zip(got["arrays"], contents(src, dst), strict=True):
            (into or t).matches(array, expected, f"an array from rank {src}", device=device)
            if isinstance(array, np.ndarray) and src != t.rank:
                t.require(array.flags.writeable, f"an array from rank {src} is read-only")
                t.require(array.flags.owndata, f"an array from rank {src} doesn't own its memory")


@rule("uneven.all_gather_v", UNEVEN)
def all_gather_v(t: Trial, shapes: str) -> None:
    """`all_gather_v` gives each rank's array with its own shape, empty or not."""
    for dtype in ("int32", "uint8"):
        gather_uneven(t, UNEVEN[shapes], dtype)


@rule("uneven.all_to_all_v", UNEVEN)
def all_to_all_v(t: Trial, shapes: str) -> None:
    """`all_to_all_v` gives rank j the j-th part of every rank, each with its own shape."""
    for dtype in ("int32", "uint8"):
        swap_uneven(t, UNEVEN[shapes], dtype)


@rule("object.values", CALLS)
def values(t: Trial, call: str) -> None:
    """Picklable objects arrive equal, from any root: None, nested ones, and ones whose sizes
    differ between ranks from nothing to over 1 MiB."""
    t.skip_if(call == "send_object" and t.size == 1, "needs 2 ranks")
    for root in roots(t):
        deliver_plain(t, call, lambda src, dst: {"src": src, "to": (dst, [1.5, None, "é"])}, root)
    deliver_plain(t, call, lambda src, dst: None)
    for length in (250, 4 * KIB, 70 * KIB, MIB + 1):
        draw = t.source()

        def make(src: int, dst: int, draw: Any = draw, length: int = length) -> bytes:
            return bytes(draw(src * t.size + dst, (0 if (src + dst) % 2 else length,), "uint8"))

        deliver_plain(t, call, make)


@rule("object.arrays", CALLS)
def arrays(t: Trial, call: str) -> None:
    """Arrays inside objects arrive in their framework, on the communicator's device, writable and
    owning their memory."""
    t.skip_if(call == "send_object" and t.size == 1, "needs 2 ranks")
    for count in (67, 100_001):
        deliver_arrays(t, call, count=count)


@rule("object.out")
def out_list(t: Trial) -> None:
    """The `out` of `all_gather_object` may be `[]` or `[None] * size`, used before or not: its
    contents are replaced, and it is returned."""
    empty: list[Any] = []
    for step, out in enumerate((empty, empty, [None] * t.size)):
        t.doing(f"all_gather_object(out={out!r:.60})")
        got = t.comm.all_gather_object((step, t.rank), out=out)
        t.require(got is out, "it didn't return `out`")
        t.equal(out, [(step, rank) for rank in t.ranks], "out")


@rule("object.order", ranks=2)
def order(t: Trial) -> None:
    """Objects between two ranks arrive in the order sent."""
    sent = [("x" * length, length) for length in (0, 100 * KIB, 1, 1, 9 * KIB, 2)]
    t.doing(f"send_object() and recv_object(), {len(sent)} times")
    for item in sent:
        if t.rank == 1:
            t.comm.send_object(item, 0)
        elif t.rank == 0:
            t.equal(t.comm.recv_object(1), item)
