"""Uneven arrays, and objects."""

import pickle
from collections.abc import Callable
from typing import Any

import numpy as np

from anycomm import _arrays
from anycomm.harness.conformance._cases.collectives import KIB, MIB, roots, segmented
from anycomm.harness.conformance._catalog import rule
from anycomm.harness.conformance._context import Context
from anycomm.harness.operations import Shape

CALLS = ("all_gather_object", "broadcast_object", "gather_object", "scatter_object", "send_object")
UNEVEN: dict[str, Callable[[int], Shape]] = {
    "lengths": lambda i: (1 + 3 * i, 2),
    "dimensions": lambda i: ((), (4,), (2, 3, 1), (1, 5))[i % 4],
    "some_empty": lambda i: (5 * (i % 2), 3),
    "all_empty": lambda i: (0, i),
    "skewed": lambda i: (300 * KIB + 1 if i == 1 else 3,),
}


def all_gather_uneven(ctx: Context, shape_of: Callable[[int], Shape], dtype: str = "int32") -> None:
    draw = ctx.new_data()
    inputs = [draw(rank, shape_of(rank), dtype) for rank in ctx.ranks]
    mine = ctx.guarded(inputs[ctx.rank])
    ctx.step(f"all_gather_v({mine}) on {ctx.framework} arrays")
    _each_matches(ctx, ctx.comm.all_gather_v(mine.array), inputs)
    ctx.expect_memory(mine, "the input")


def all_to_all_uneven(ctx: Context, shape_of: Callable[[int], Shape], dtype: str = "int32") -> None:
    draw = ctx.new_data()

    def part(src: int, dst: int) -> Any:
        return draw(src * ctx.size + dst, shape_of(2 * src + dst), dtype)

    parts = [ctx.guarded(part(ctx.rank, dst)) for dst in ctx.ranks]
    ctx.step(f"all_to_all_v([{', '.join(map(str, parts)):.100}]) on {ctx.framework} arrays")
    got = ctx.comm.all_to_all_v([guarded.array for guarded in parts])
    _each_matches(ctx, got, [part(src, ctx.rank) for src in ctx.ranks])
    for guarded in parts:
        ctx.expect_memory(guarded, "an input")


def _each_matches(ctx: Context, got: Any, expected: list[Any]) -> None:
    if ctx.expect(
        isinstance(got, list) and len(got) == ctx.size, "it gave no list of one item a rank"
    ):
        for rank in ctx.ranks:
            ctx.expect_array(got[rank], expected[rank], f"item {rank}")


def deliver(
    ctx: Context, call: str, make: Callable[[int, int], Any], root: int = 0, **options: Any
) -> list[tuple[Any, int, int]]:
    """Make one object call, whose objects come from `make(src, dst)`.

    Returns `(object, src, dst)` for each object that this rank received.
    """
    comm, rank = ctx.comm, ctx.rank
    ctx.step(f"{call}({', '.join([f'root={root}', *(f'{k}={v!r}' for k, v in options.items())])})")
    if call == "broadcast_object":
        got = comm.broadcast_object(make(root, 0) if rank == root else None, root, **options)
        return [(got, root, 0)]
    if call == "scatter_object":
        parts = [make(root, dst) for dst in ctx.ranks] if rank == root else None
        return [(comm.scatter_object(parts, root, **options), root, rank)]
    if call == "send_object":
        dst = (root + 1) % ctx.size
        if rank == root != dst:
            comm.send_object(make(root, dst), dst)
        return [(comm.recv_object(root, **options), root, dst)] if rank == dst != root else []
    if call == "all_gather_object":
        got = comm.all_gather_object(make(rank, 0), **options)
    else:
        got = comm.gather_object(make(rank, 0), root, **options)
        if rank != root:
            ctx.expect_equal(got, None)
            return []
    ctx.expect(isinstance(got, list) and len(got) == ctx.size, "it gave no list of one item a rank")
    return [(item, src, 0) for src, item in enumerate(got)]


def deliver_plain(ctx: Context, call: str, make: Callable[[int, int], Any], root: int = 0) -> None:
    for got, src, dst in deliver(ctx, call, make, root):
        ctx.expect_equal(got, make(src, dst), f"the object from rank {src}")


def deliver_arrays(ctx: Context, call: str, into: Context | None = None, count: int = 67) -> None:
    """Send objects that hold arrays of `ctx`'s framework, and check what arrives.

    With `into`, the receiver asks for the arrays in that context's framework.
    """
    draw = ctx.new_data()
    kinds = (((count,), "float32"), ((2, 3), "bfloat16"), ((), "int64"), ((0, 2), "bool"))
    kept = [kind for kind in kinds if kind[1] in ctx.dtypes and kind[1] in (into or ctx).dtypes]

    def contents(src: int, dst: int) -> list[Any]:
        return [draw(src * ctx.size + dst, shape, dtype) for shape, dtype in kept]

    def make(src: int, dst: int) -> Any:
        arrays = [_arrays.from_numpy(x, ctx.framework, ctx.comm.device) for x in contents(src, dst)]
        return {"from": src, "arrays": arrays}

    options = {"arrays": into.framework} if into else {}
    device = "cpu" if into and into.framework == "numpy" else None
    for got, src, dst in deliver(ctx, call, make, ctx.last, **options):
        ctx.expect_equal(got["from"], src, "the sender named in the object")
        for array, expected in zip(got["arrays"], contents(src, dst), strict=True):
            (into or ctx).expect_array(array, expected, f"an array from rank {src}", device=device)
            if isinstance(array, np.ndarray) and src != ctx.rank:
                ctx.expect(array.flags.writeable, f"an array from rank {src} is read-only")
                ctx.expect(array.flags.owndata, f"an array from rank {src} doesn't own its memory")


@rule("uneven.all_gather_v", UNEVEN)
def all_gather_v(ctx: Context, shapes: str) -> None:
    """`all_gather_v` gives each rank's array with its own shape, empty or not."""
    for dtype in ("int32", "uint8"):
        all_gather_uneven(ctx, UNEVEN[shapes], dtype)
    for nbytes in segmented(ctx) if shapes == "skewed" else ():
        each = [(nbytes,), (0,), (nbytes // 3,), (5,)] * ctx.size
        all_gather_uneven(ctx, each.__getitem__, "uint8")


@rule("uneven.all_to_all_v", UNEVEN)
def all_to_all_v(ctx: Context, shapes: str) -> None:
    """`all_to_all_v` gives rank j the j-th part of every rank, each with its own shape."""
    for dtype in ("int32", "uint8"):
        all_to_all_uneven(ctx, UNEVEN[shapes], dtype)


@rule("object.values", CALLS)
def values(ctx: Context, call: str) -> None:
    """Picklable objects arrive equal, from any root: None, nested ones, and ones whose sizes
    differ between ranks from nothing to over 1 MiB."""
    ctx.skip_if(call == "send_object" and ctx.size == 1, "needs 2 ranks")
    for root in roots(ctx):
        deliver_plain(ctx, call, lambda src, dst: {"src": src, "to": (dst, [1.5, None, "é"])}, root)
    deliver_plain(ctx, call, lambda src, dst: None)
    for length in (250, 4 * KIB, 70 * KIB, MIB + 1):
        draw = ctx.new_data()

        def make(src: int, dst: int, draw: Any = draw, length: int = length) -> bytes:
            return bytes(draw(src * ctx.size + dst, (0 if (src + dst) % 2 else length,), "uint8"))

        deliver_plain(ctx, call, make)


@rule("object.arrays", CALLS)
def arrays(ctx: Context, call: str) -> None:
    """Arrays inside objects arrive in their framework, on the communicator's device, writable and
    owning their memory."""
    ctx.skip_if(call == "send_object" and ctx.size == 1, "needs 2 ranks")
    for count in (67, 100_001, *(nbytes // 16 for nbytes in segmented(ctx))):
        deliver_arrays(ctx, call, count=count)


@rule("object.like_pickle", CALLS)
def like_pickle(ctx: Context, call: str) -> None:
    """Small or large, NumPy arrays arrive with the dtype and strides that pickle gives them, and
    writable. A `PickleBuffer` arrives as bytes or a bytearray."""
    ctx.skip_if(call == "send_object" and ctx.size == 1, "needs 2 ranks")
    for length in (5, 3001):

        def make(src: int, dst: int, length: int = length) -> list[Any]:
            block = np.arange(6 * length).reshape(2, 3, length) + src * ctx.size + dst
            swapped = np.frombuffer(block.tobytes(), ">i8")
            buffers = [pickle.PickleBuffer(kind(block)) for kind in (bytes, bytearray)]
            return [block.T, block.transpose(1, 0, 2), block[:, ::2], swapped, *buffers]

        for got, src, dst in deliver(ctx, call, make, ctx.last):
            if call == "broadcast_object" and src == ctx.rank:
                continue  # the root keeps its own object
            wanted = pickle.loads(pickle.dumps(make(src, dst), 5))
            for index, (item, expected) in enumerate(zip(got, wanted, strict=True)):
                what = f"item {index} from rank {src}"
                if isinstance(expected, np.ndarray):
                    ctx.expect(item.flags.writeable, f"{what} is read-only")
                    item, expected = ((x.dtype, x.strides, x.tobytes()) for x in (item, expected))
                ctx.expect_equal(item, expected, what)


class _Reusing:
    """Gives its state in memory that the next one overwrites."""

    def __init__(self, scratch: Any, values: Any) -> None:
        self.scratch, self.values = scratch, values

    def __reduce__(self) -> tuple[Any, ...]:
        _arrays.adapter_of(self.scratch).assign(self.scratch, self.values)
        return list, ([self.scratch[:]],)


@rule("object.state", CALLS)
def state(ctx: Context, call: str) -> None:
    """An array arrives as it was when `__reduce__` gave it, though its memory is then reused."""
    ctx.skip_if(call == "send_object" and ctx.size == 1, "needs 2 ranks")
    ctx.needs_views()
    for count in (5, 20_001):
        draw, scratch = ctx.new_data(), ctx.array((count,), "int32")

        def contents(src: int, dst: int, draw: Any = draw, count: int = count) -> list[Any]:
            return [draw(2 * (src * ctx.size + dst) + i, (count,), "int32") for i in (0, 1)]

        def make(src: int, dst: int, scratch: Any = scratch) -> list[_Reusing]:
            place = ctx.framework, ctx.comm.device
            return [_Reusing(scratch, _arrays.from_numpy(x, *place)) for x in contents(src, dst)]

        for got, src, dst in deliver(ctx, call, make, ctx.last):
            if call != "broadcast_object" or src != ctx.rank:
                for (array,), expected in zip(got, contents(src, dst), strict=True):
                    ctx.expect_array(array, expected, f"an array from rank {src}")


@rule("object.out")
def out_list(ctx: Context) -> None:
    """The `out` of `all_gather_object` may be `[]` or `[None] * size`, used before or not: its
    contents are replaced, and it is returned."""
    empty: list[Any] = []
    for step, out in enumerate((empty, empty, [None] * ctx.size)):
        ctx.step(f"all_gather_object(out={out!r:.60})")
        got = ctx.comm.all_gather_object((step, ctx.rank), out=out)
        ctx.expect(got is out, "it didn't return `out`")
        ctx.expect_equal(out, [(step, rank) for rank in ctx.ranks], "out")


@rule("object.order", ranks=2)
def order(ctx: Context) -> None:
    """Objects between two ranks arrive in the order sent."""
    sent = [("x" * length, length) for length in (0, 100 * KIB, 1, 1, 9 * KIB, 2)]
    ctx.step(f"send_object() and recv_object(), {len(sent)} times")
    for item in sent:
        if ctx.rank == 1:
            ctx.comm.send_object(item, 0)
        elif ctx.rank == 0:
            ctx.expect_equal(ctx.comm.recv_object(1), item)
