"""Collectives that only move data, built on `post`, for any number of ranks.

Small messages take a logarithmic number of rounds. For large ones no rank sends or receives more
than it must, and scratch memory is bounded.
"""

from collections.abc import Sequence

from anycomm._core.drivers import PEERS_AT_ONCE, Context
from anycomm.plugin import Buffer
from anycomm.plugin._backend import Stepping

SMALL_BYTES = 64 << 10
SMALL_ROW_BYTES = 1 << 10
SEGMENT_BYTES = 4 << 20


class Rows:
    """A buffer cut into rows as equal as whole units allow."""

    def __init__(self, data: Buffer, count: int, unit: int = 1) -> None:
        self.data, self.count, self._unit = data, count, unit

    def start(self, index: int) -> int:
        return self.data.nbytes // self._unit * index // self.count * self._unit

    def __getitem__(self, index: int) -> Buffer:
        index %= self.count
        return self.data[self.start(index) : self.start(index + 1)]

    def run(self, first: int, length: int) -> list[Buffer]:
        """Consecutive rows, as two pieces if they wrap around."""
        first %= self.count
        end = first + length
        pieces = [self.data[self.start(first) : self.start(min(end, self.count))]]
        return pieces if end <= self.count else [*pieces, self.data[: self.start(end - self.count)]]


def doublings(size: int) -> list[int]:
    return [1 << bit for bit in range((size - 1).bit_length())]


def barrier(ctx: Context) -> Stepping[None]:
    """Dissemination."""
    token, echo = ctx.memory.allocate(1), ctx.memory.allocate(1)
    for distance in doublings(ctx.size):
        yield ctx.transfer([(token, ctx.rank + distance)], [(echo, ctx.rank - distance)])


def spread(ctx: Context, rows: Rows, ranks: Sequence[int]) -> Stepping[None]:
    """Each of `ranks` starts with its own row and ends with all: Bruck's algorithm, in place."""
    count, me = len(ranks), ranks.index(ctx.rank)
    for have in doublings(count):
        length = min(have, count - have)
        yield ctx.transfer(
            [(piece, ranks[me - have]) for piece in rows.run(me, length)],
            [(piece, ranks[(me + have) % count]) for piece in rows.run(me + have, length)],
        )


def all_gather(ctx: Context, x: Buffer, out: Buffer) -> Stepping[None]:
    rows = Rows(out, ctx.size)
    ctx.memory.copy(rows[ctx.rank], x)
    yield from spread(ctx, rows, range(ctx.size))


def tree(ctx: Context, root: int) -> tuple[int | None, int, list[tuple[int, int, int]]]:
    """A binomial tree: this rank's parent, its subtree's size, and its children, smallest first.

    A subtree is a run of ranks that starts at its top. A child is (rank, offset, subtree's size).
    """
    me = (ctx.rank - root) % ctx.size
    reach = min(me & -me or ctx.size, ctx.size - me)
    children = [(ctx.rank + step, step, min(step, reach - step)) for step in doublings(reach)]
    return (ctx.rank - (me & -me) if me else None), reach, children


def broadcast(ctx: Context, x: Buffer, root: int) -> Stepping[None]:
    if x.nbytes <= max(SMALL_BYTES, SMALL_ROW_BYTES * ctx.size) or ctx.size == 2:
        parent, _, children = tree(ctx, root)
        if parent is not None:
            yield ctx.transfer([], [(x, parent)])
        for child, _, _ in reversed(children):
            yield ctx.transfer([(x, child)], [])
        return
    # The root sends each byte once, and goes on to the next segment while the others spread it.
    others = [rank for rank in range(ctx.size) if rank != root]
    segment = max(SEGMENT_BYTES, SMALL_BYTES * ctx.size)
    for start in range(0, x.nbytes, segment):
        rows = Rows(x[start : start + segment], len(others))
        if ctx.rank == root:
            yield ctx.transfer([(rows[at], rank) for at, rank in enumerate(others)], [])
        else:
            yield ctx.transfer([], [(rows[others.index(ctx.rank)], root)])
            yield from spread(ctx, rows, others)


def _through_tree(ctx: Context, row_bytes: int) -> bool:
    return ctx.size > 3 and row_bytes <= SMALL_ROW_BYTES


def collect(ctx: Context, own: Buffer, rows: Rows | None, root: int) -> Stepping[None]:
    """Every other rank's `own` goes straight into the root's rows."""
    if rows is None:
        yield ctx.transfer([(own, root)], [])
    else:
        yield ctx.transfer([], [(rows[r], r) for r in range(ctx.size) if r != root])


def gather(ctx: Context, x: Buffer, out: Buffer | None, root: int) -> Stepping[None]:
    rows = None if out is None else Rows(out, ctx.size)
    if not _through_tree(ctx, x.nbytes):
        if rows is not None:
            ctx.memory.copy(rows[root], x)
        yield from collect(ctx, x, rows, root)
        return
    parent, reach, children = tree(ctx, root)
    below = Rows(ctx.memory.allocate(reach * x.nbytes), reach)
    ctx.memory.copy(below[0], x)
    yield ctx.transfer([], [(below.run(at, n)[0], child) for child, at, n in children])
    if parent is not None:
        yield ctx.transfer([(below.data, parent)], [])
    elif rows is not None:
        join(ctx, rows.run(root, ctx.size), below.data, outward=True)


def scatter(ctx: Context, x: Buffer | None, out: Buffer, root: int) -> Stepping[None]:
    rows = None if x is None else Rows(x, ctx.size)
    if not _through_tree(ctx, out.nbytes):
        if rows is None:
            yield ctx.transfer([], [(out, root)])
        else:
            ctx.memory.copy(out, rows[root])
            yield ctx.transfer([(rows[r], r) for r in range(ctx.size) if r != root], [])
        return
    parent, reach, children = tree(ctx, root)
    below = Rows(ctx.memory.allocate(reach * out.nbytes), reach)
    if parent is not None:
        yield ctx.transfer([], [(below.data, parent)])
    elif rows is not None:
        join(ctx, rows.run(root, ctx.size), below.data)
    ctx.memory.copy(out, below[0])
    yield ctx.transfer([(below.run(at, n)[0], child) for child, at, n in children], [])


def join(ctx: Context, pieces: Sequence[Buffer], whole: Buffer, outward: bool = False) -> None:
    """Copy pieces, end to end, into `whole`, or out of it."""
    start = 0
    for piece in pieces:
        part = whole[start : start + piece.nbytes]
        ctx.memory.copy(*((piece, part) if outward else (part, piece)))
        start += piece.nbytes


def all_to_all(ctx: Context, x: Buffer, out: Buffer) -> Stepping[None]:
    rank, size = ctx.rank, ctx.size
    mine, theirs = Rows(x, size), Rows(out, size)
    row_bytes = x.nbytes // size
    if size <= PEERS_AT_ONCE or row_bytes > SMALL_ROW_BYTES:
        ctx.memory.copy(theirs[rank], mine[rank])
        yield from ctx.pairwise(*({r: [rows[r]] for r in range(size)} for rows in (mine, theirs)))
        return
    # Bruck's algorithm: the row for rank + i takes a hop for each bit that is set in i.
    moving = Rows(ctx.memory.allocate(x.nbytes), size)
    packed, arrived = ctx.memory.allocate(x.nbytes), ctx.memory.allocate(x.nbytes)
    join(ctx, mine.run(rank, size), moving.data)
    for hop in doublings(size):
        runs = [moving.run(at, min(hop, size - at))[0] for at in range(hop, size, 2 * hop)]
        nbytes = sum(run.nbytes for run in runs)
        join(ctx, runs, packed)
        yield ctx.transfer([(packed[:nbytes], rank + hop)], [(arrived[:nbytes], rank - hop)])
        join(ctx, runs, arrived, outward=True)
    join(ctx, [theirs[rank - distance] for distance in range(size)], moving.data, outward=True)
