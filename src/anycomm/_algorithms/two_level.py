"""Collectives in which a host's ranks combine in shared memory, so that a block crosses once.

The data goes in segments. On each host one rank, the segment's owner, collects it, moves it between
hosts by a generic algorithm, and hands the result out. The ranks of a host own segments in turn, so
hosts may hold any numbers of ranks, in any order.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate

from anycomm._algorithms import moving, reducing
from anycomm._algorithms.moving import Rows
from anycomm._algorithms.reducing import Halving, Reducer
from anycomm._algorithms.segments import Overlap, Segment
from anycomm._core.drivers import Context, Driver
from anycomm._core.staging import Memory
from anycomm.plugin import Buffer
from anycomm.plugin._backend import Stepping

SEGMENT_BYTES = 1 << 20
LEAST_SHARE_BYTES = 32 << 10
"""Segments grow with the hosts, as far as scratch memory allows, so that messages aren't tiny."""
LEAST_SAVED_BYTES = 1 << 20
"""One level is quicker until the inputs of all but one rank a host come to this. That is not so on
a backend that blocks, where every message costs a switch of threads."""
PACKED_ROW_BYTES = 64 << 10
"""An all_gather of longer rows hands each out by itself, in place of copying them together."""


class Blocks(Rows):
    """Rows of one length in the order of their hosts, cut into a block for each host."""

    def __init__(self, data: Buffer, firsts: list[int]) -> None:
        super().__init__(data, len(firsts) - 1)
        self._firsts = firsts

    def start(self, index: int) -> int:
        return self.data.nbytes // self._firsts[-1] * self._firsts[index]


class TwoLevel:
    """`hosts` has each host's ranks, and `local` drives a channel among those of this one."""

    def __init__(self, hosts: list[list[int]], rank: int, local: Driver, blocking: bool) -> None:
        self._hosts, self._local, self._overlap = hosts, Context.of(local, Memory()), Overlap()
        self._host_of = {each: at for at, host in enumerate(hosts) for each in host}
        self._here = self._host_of[rank]
        self._in_order = list(self._host_of)
        self._firsts = list(accumulate(map(len, hosts), initial=0))
        self._least_bytes = 0 if blocking else LEAST_SAVED_BYTES // (self._firsts[-1] - len(hosts))
        shares = len(hosts) * LEAST_SHARE_BYTES
        self._segment_bytes = min(max(SEGMENT_BYTES, shares), moving.SEGMENT_BYTES // 2)
        self._segments: dict[str, Callable[..., Iterator[Segment]]] = {
            "barrier": self._barrier,
            "broadcast": self._broadcast,
            "all_gather": self._all_gather,
            "all_reduce": self._all_reduce,
            "reduce": self._reduce,
            "reduce_scatter": self._reduce_scatter,
        }

    def takes(self, op: str, nbytes: int) -> bool:
        """`nbytes` is the size of the call's largest buffer."""
        given = nbytes // self._firsts[-1] if op == "all_gather" else nbytes
        return op in self._segments and given >= self._least_bytes

    def run(self, ctx: Context, op: str, *arguments: object) -> Stepping[None]:
        """It takes the arguments of the Backend method of that name."""
        return self._overlap.run(self._segments[op](ctx, *arguments))

    def all_gather_v(
        self, ctx: Context, own: Sequence[Buffer], rows: dict[int, list[Buffer]]
    ) -> Stepping[None]:
        """`rows` has the buffers for each rank that gives any, this one's included."""
        return self._overlap.run(self._spread_rows(ctx, own, rows))

    # What the operations share

    def _cuts(self, nbytes: int, rows: int = 1) -> Iterator[tuple[int, slice]]:
        """Each segment's number, and its bytes in each of `rows`."""
        step = max(self._segment_bytes // rows // 64 * 64, 64)
        return enumerate(slice(start, start + step) for start in range(0, nbytes, step))

    def _owners(self, ctx: Context, number: int, root: int = -1) -> tuple[int, Context | None]:
        """A segment's owner among this host's ranks, and on it the context of all its owners.

        A root owns every segment on its host.
        """
        owners = [host[number % len(host)] for host in self._hosts]
        if root >= 0:
            owners[self._host_of[root]] = root
        owner = owners[self._here]
        among = ctx.among(owners) if owner == ctx.rank else None
        return self._hosts[self._here].index(owner), among

    def _hand_out(self, data: Buffer, owner: int) -> Stepping[None]:
        x, out = (data, None) if owner == self._local.rank else (None, data)
        yield self._local.collective("broadcast", x, out, root=owner)

    def _collect(
        self, reducer: Reducer, x: Buffer, total: Buffer | None, owner: int
    ) -> Stepping[None]:
        """Reduce this host's `x` into the owner's `total`."""
        if reducer.growth > 1:
            narrow, x = x, reducer.scratch(x.nbytes) if total is None else total
            yield from reducer.load(x, [narrow])
        yield self._local.collective("reduce", x, total, reducer.reduction, owner)

    # The segments of each operation

    def _barrier(self, ctx: Context) -> Iterator[Segment]:
        def meet() -> Stepping[None]:
            yield self._local.collective("barrier", None, None)

        _, owners = self._owners(ctx, 0)
        yield Segment(meet(), owners and moving.barrier(owners), meet())

    def _broadcast(self, ctx: Context, x: Buffer, root: int) -> Iterator[Segment]:
        for number, cut in self._cuts(x.nbytes):
            owner, owners = self._owners(ctx, number, root)
            across = owners and moving.broadcast(owners, x[cut], self._host_of[root])
            yield Segment((), across, self._hand_out(x[cut], owner))

    def _all_reduce(
        self, ctx: Context, x: Buffer, out: Buffer, reduction: str
    ) -> Iterator[Segment]:
        reducer = Reducer(ctx, x.dtype, reduction)

        def across(owners: Context, total: Buffer, result: Buffer) -> Stepping[None]:
            yield from reducing.all_reduce(owners, total, total, reducer.reduction)
            yield from reducer.store(result, total)

        for number, cut in self._cuts(x.nbytes):
            owner, owners = self._owners(ctx, number)
            total = crossing = None
            if owners:
                total = out[cut] if reducer.growth == 1 else reducer.scratch(x[cut].nbytes)
                crossing = across(owners, total, out[cut])
            up = self._collect(reducer, x[cut], total, owner)
            yield Segment(up, crossing, self._hand_out(out[cut], owner))

    def _reduce(
        self, ctx: Context, x: Buffer, out: Buffer | None, reduction: str, root: int
    ) -> Iterator[Segment]:
        reducer, top = Reducer(ctx, x.dtype, reduction), self._host_of[root]

        def across(owners: Context, total: Buffer, cut: slice) -> Stepping[None]:
            result = None if out is None else total
            yield from reducing.reduce(owners, total, result, reducer.reduction, top)
            if out is not None:
                yield from reducer.store(out[cut], total)

        for number, cut in self._cuts(x.nbytes):
            owner, owners = self._owners(ctx, number, root)
            total = crossing = None
            if owners:
                if out is None or reducer.growth > 1:
                    total = reducer.scratch(x[cut].nbytes)
                else:
                    total = out[cut]
                crossing = across(owners, total, cut)
            yield Segment(self._collect(reducer, x[cut], total, owner), crossing, ())

    def _reduce_scatter(
        self, ctx: Context, x: Buffer, out: Buffer, reduction: str
    ) -> Iterator[Segment]:
        reducer, rows = Reducer(ctx, x.dtype, reduction), Rows(x, ctx.size)

        def up(packed: Buffer, cut: slice, owner: int) -> Stepping[None]:
            yield from reducer.load(packed, [rows[rank][cut] for rank in self._in_order])
            total = packed if owner == self._local.rank else None
            yield self._local.collective("reduce", packed, total, reducer.reduction, owner)

        def across(owners: Context, blocks: Blocks) -> Stepping[None]:
            data = blocks.data
            halving = Halving(owners, Reducer(owners, data.dtype, reducer.reduction), data.nbytes)
            yield from halving.run([blocks[at] for at in range(blocks.count)], blocks[self._here])

        def down(block: Buffer, result: Buffer, owner: int) -> Stepping[None]:
            total = result if reducer.growth == 1 else reducer.scratch(result.nbytes)
            given = block if owner == self._local.rank else None
            yield self._local.collective("scatter", given, total, root=owner)
            yield from reducer.store(result, total)

        for number, cut in self._cuts(out.nbytes, ctx.size):
            owner, owners = self._owners(ctx, number)
            blocks = Blocks(reducer.scratch(out[cut].nbytes * ctx.size), self._firsts)
            yield Segment(
                up(blocks.data, cut, owner),
                owners and across(owners, blocks),
                down(blocks[self._here], out[cut], owner),
            )

    def _all_gather(self, ctx: Context, x: Buffer, out: Buffer) -> Iterator[Segment]:
        rows = Rows(out, ctx.size)
        if x.nbytes > PACKED_ROW_BYTES:
            yield from self._spread_rows(ctx, [x], {r: [rows[r]] for r in range(ctx.size)})
            return

        def up(own: Buffer, block: Buffer, owner: int) -> Stepping[None]:
            collected = block if owner == self._local.rank else None
            yield self._local.collective("gather", own, collected, root=owner)

        def down(packed: Buffer, cut: slice, owner: int) -> Stepping[None]:
            yield from self._hand_out(packed, owner)
            moving.join(ctx, [rows[rank][cut] for rank in self._in_order], packed, outward=True)

        for number, cut in self._cuts(x.nbytes, ctx.size):
            owner, owners = self._owners(ctx, number)
            blocks = Blocks(ctx.memory.allocate(x[cut].nbytes * ctx.size), self._firsts)
            yield Segment(
                up(x[cut], blocks[self._here], owner),
                owners and moving.spread(owners, blocks, range(owners.size)),
                down(blocks.data, cut, owner),
            )

    def _spread_rows(
        self, ctx: Context, own: Sequence[Buffer], rows: dict[int, list[Buffer]]
    ) -> Iterator[Segment]:
        """Each rank sends its row to one rank of every other host, which hands it out there."""
        here = self._hosts[self._here]
        places = {rank: place for place, rank in enumerate(self._in_order) if rank in rows}
        owners = {
            rank: here.index(rank) if self._host_of[rank] == self._here else place % len(here)
            for rank, place in places.items()
        }
        others = [host for host in self._hosts if host is not here and ctx.rank in rows]
        receivers = [host[places[ctx.rank] % len(host)] for host in others]
        senders = {rank for rank in rows if owners[rank] == self._local.rank} - {ctx.rank}

        def pieces(buffers: Sequence[Buffer]) -> Iterator[Buffer]:
            return (data[cut] for data in buffers for _, cut in self._cuts(data.nbytes))

        def down(mine: Buffer | None, parts: dict[int, Buffer]) -> Stepping[None]:
            if mine is not None:
                ctx.memory.copy(parts[ctx.rank], mine)
            for rank, part in parts.items():
                yield from self._hand_out(part, owners[rank])

        given, left = pieces(own), {rank: pieces(rows[rank]) for rank in places}
        while True:
            parts = {rank: part for rank in left if (part := next(left[rank], None)) is not None}
            if not parts:
                return
            mine = next(given, None)
            sends = {} if mine is None else {receiver: [mine] for receiver in receivers}
            recvs = {rank: [parts[rank]] for rank in senders if rank in parts}
            yield Segment((), ctx.pairwise(sends, recvs), down(mine, parts))
