"""The calls whose receivers know no sizes in advance: objects, and the uneven forms.

A slot of fixed size goes first, with the lengths and as much of the body as fits. The rest of the
body follows if there is any, and then each large array, straight between the arrays' own memory.
"""

from collections.abc import Callable, Sequence
from typing import Any

from anycomm._lib import algorithms, collectives, messages
from anycomm._lib.algorithms import Context
from anycomm._lib.arguments import Operand
from anycomm._lib.engine import Engine
from anycomm._lib.messages import Message, PostOffice
from anycomm._lib.parcels import Arrival, Parcel, Placement
from anycomm._lib.spaces import HOST, Space
from anycomm._lib.staging import Staging
from anycomm._lib.tasks import Steps
from anycomm._native import buffer as native
from anycomm._native.buffer import Buffer, View
from anycomm._native.fast import ROOM_BYTES as ROOM
from anycomm._native.fast import SLOT_BYTES as SLOT
from anycomm._native.fast import lengths_in, slot_of
from anycomm._native.recorder import Call

PADDED_BYTES = 256 << 10

Carry = Callable[[list[list[Buffer]], list[list[Buffer]]], Steps[None]]
"""Moves a list of buffers to each peer, and fills a list from each."""


def _slot(parcel: Parcel) -> bytes:
    return slot_of(parcel.body, parcel.pickle_bytes, parcel.entries_bytes)


class Delivery:
    """One call's parcels: `outgoing` has one or None for each rank, and `senders` send here."""

    def __init__(
        self,
        engine: Engine,
        channel: int,
        outgoing: Sequence[Parcel | None],
        senders: Sequence[int],
        placement: Placement,
    ) -> None:
        self._engine, self._outgoing = engine, outgoing
        self._senders, self._placement = senders, placement
        parcels = [parcel for parcel in dict.fromkeys(outgoing) if parcel is not None]
        views = [view for parcel in parcels for view in parcel.large]
        self.staging = staging = Staging(engine, engine.links[channel], views, False)
        self.space: Space = staging.space
        self._large = {p: [staging.source(view) for view in p.large] for p in parcels}
        self.lengths: list[int] = []

    def receive_slots(self, call: Call, slots: Buffer | None) -> Steps[list[Any]]:
        """Each sender's header, and its body with only the first part filled in."""
        if slots is None:
            return []
        slots = yield from self.space.download(slots)
        heads = []
        for end in range(SLOT, slots.nbytes + 1, SLOT):
            lengths = lengths_in(slots[end - SLOT : end])
            if lengths is None:  # another call's data, which no check has caught yet
                self._engine.differs(call)
            pickle_bytes, entries_bytes, nbytes = lengths
            body = memoryview(slots[end - ROOM : end])[:nbytes]
            if nbytes > ROOM:
                first, body = body, memoryview(self._keep(native.allocate(nbytes)))
                body[:ROOM] = first
            heads.append((body, pickle_bytes, entries_bytes))
            self.lengths.append(nbytes)
        return heads

    def _keep(self, data: Buffer) -> Buffer:
        self.staging.held.append(data)
        return data

    def complete(
        self, heads: list[Any], carry: Carry, carry_rest: Carry | None = None
    ) -> Steps[list[Arrival]]:
        """Everything after the slots. A rank's own parcel is copied."""
        rank, size, space = self._engine.rank, self._engine.size, self.space
        rests = {
            parcel: [space.upload(native.wrap(parcel.body)[ROOM:])]
            for parcel in self._large
            if len(parcel.body) > ROOM
        }
        wanted: list[list[Buffer]] = [[] for _ in range(size)]
        tails = []
        for sender, (body, _, _) in zip(self._senders, heads, strict=True):
            if len(body) > ROOM:
                tail = native.wrap(body)[ROOM:]
                wanted[sender] = [tail if space is HOST else space.allocate(tail.nbytes)]
                tails.append((tail, wanted[sender][0]))
        if rests or tails:
            self.staging.held.append(rests)
            offered = [rests.get(parcel, []) if parcel else [] for parcel in self._outgoing]
            self._copy_own(offered[rank], wanted[rank])
            yield from (carry_rest or carry)(offered, wanted)
            for tail, arrived in tails:
                native.copy(tail, (yield from space.download(arrived)))
        arrivals = [Arrival(body, data, listed, self._placement) for body, data, listed in heads]
        wanted = [[] for _ in range(size)]
        for sender, arrival in zip(self._senders, arrivals, strict=True):
            wanted[sender] = [self._target(view) for view in arrival.large]
        offered = [self._large[parcel] if parcel else [] for parcel in self._outgoing]
        if any(offered) or any(wanted):
            self._copy_own(offered[rank], wanted[rank])
            yield from carry(offered, wanted)
        return arrivals

    def _copy_own(self, sources: list[Buffer], targets: list[Buffer]) -> None:
        for source, target in zip(sources, targets, strict=False):
            self.space.copy(target, source)

    def _target(self, view: View) -> Buffer:
        self.staging.held.append(view)
        return self.staging.target(Operand(view.array, "a received array", view.device))


def _padded(ctx: Context, longest: int) -> Carry:
    """Gathers short bodies in few rounds, as rows of one length."""

    def carry(offered: list[list[Buffer]], wanted: list[list[Buffer]]) -> Steps[None]:
        rows = algorithms.Rows(ctx.space.allocate(longest * ctx.size), ctx.size)
        algorithms.join(ctx, offered[ctx.rank], rows[ctx.rank])
        yield from collectives.move(
            ctx, "all_gather", [rows[ctx.rank], rows.data], rows.data.nbytes
        )
        for rank, pieces in enumerate(wanted):
            algorithms.join(ctx, pieces, rows[rank], outward=True)

    return carry


class Exchange:
    """An object collective, staged. `pattern` is the fixed-shape collective that it follows."""

    def __init__(
        self,
        engine: Engine,
        pattern: str,
        parcels: Sequence[Parcel],
        placement: Placement,
        root: int = -1,
    ) -> None:
        rank, size = engine.rank, engine.size
        everyone = range(size)
        outgoing: Sequence[Parcel | None] = [None] * size
        if pattern == "gather":
            outgoing = [parcels[0] if peer == root else None for peer in everyone]
        elif parcels:
            outgoing = parcels if pattern in ("scatter", "all_to_all") else [parcels[0]] * size
        senders: Sequence[int] = everyone
        keeps = pattern == "broadcast" and rank == root and placement.framework is None
        if keeps or (pattern == "gather" and rank != root):
            senders = []
        elif pattern in ("broadcast", "scatter"):
            senders = [root]
        self._engine, self._pattern, self._root = engine, pattern, root
        self._slots = b"".join([_slot(parcel) for parcel in parcels])
        self._count = len(senders)
        self._delivery = Delivery(engine, 1, outgoing, senders, placement)

    def run(self, op: str, dtype: str | None, timeout: float | None) -> list[Any]:
        """What each sender sent, in rank order."""
        engine, delivery = self._engine, self._delivery
        call = engine.note(op, dtype, root=self._root)
        engine.path = "generic"
        arrivals = collectives.execute(
            engine,
            delivery.staging,
            call,
            lambda ctx: self._steps(ctx, call),
            False,
            timeout,
            1 << 22,
        )
        return [arrival.open() for arrival in arrivals]

    def resume(self, call: Call, slots: Buffer, timeout: float | None) -> list[Any]:
        """Go on with a blocking call whose slots the compiled path has gathered."""
        engine, staging = self._engine, self._delivery.staging
        block = engine.board is not None and engine.board.blocking

        def steps() -> Steps[list[Arrival]]:
            engine.exposed = True
            arrivals = yield from self._rest(Context(engine.links[1], HOST, block), call, slots)
            yield from staging.deliver()
            return arrivals

        return [
            arrival.open() for arrival in engine.run([call], steps(), timeout, 1 << 22, staging)
        ]

    def _steps(self, ctx: Context, call: Call) -> Steps[list[Arrival]]:
        pattern, root = self._pattern, self._root
        mine = ctx.space.upload(native.wrap(self._slots)) if self._slots else None
        theirs = ctx.space.allocate(SLOT * self._count) if self._count else None
        if pattern == "broadcast":
            yield from collectives.move(ctx, pattern, [mine or theirs], SLOT, root)
            theirs = theirs and (mine or theirs)
        else:
            yield from collectives.move(ctx, pattern, [mine, theirs], SLOT * ctx.size, root)
        return (yield from self._rest(ctx, call, theirs))

    def _rest(self, ctx: Context, call: Call, slots: Buffer | None) -> Steps[list[Arrival]]:
        pattern, root, delivery = self._pattern, self._root, self._delivery
        heads = yield from delivery.receive_slots(call, slots)

        def carry(offered: list[list[Buffer]], wanted: list[list[Buffer]]) -> Steps[None]:
            if pattern != "broadcast":
                yield from algorithms.pairwise(ctx, offered, wanted)
                return
            for data in (offered if ctx.rank == root else wanted)[root]:
                yield from collectives.move(ctx, pattern, [data], data.nbytes, root)

        longest = max(delivery.lengths, default=0) - ROOM
        short = pattern == "all_gather" and 0 < longest * ctx.size <= PADDED_BYTES
        return (
            yield from delivery.complete(heads, carry, _padded(ctx, longest) if short else None)
        )


def message(
    office: PostOffice,
    parcel: Parcel | None,
    peer: int,
    placement: Placement,
    timeout: float | None,
) -> Any:
    """Send a parcel to the peer or, if it is None, receive one."""
    engine = office.engine
    op = "recv_object" if parcel is None else "send_object"
    outgoing = [parcel if rank == peer else None for rank in range(engine.size)]
    delivery = Delivery(engine, 0, outgoing, [peer] if parcel is None else [], placement)
    space, direct = delivery.space, engine.direct(False)
    slot = space.allocate(SLOT) if parcel is None else space.upload(native.wrap(_slot(parcel)))
    first = engine.note(op, peer=peer)
    calls = [first]

    def carry(offered: list[list[Buffer]], wanted: list[list[Buffer]]) -> Steps[None]:
        parts = [
            Message(engine.note(op, peer=peer), d, space) for d in offered[peer] + wanted[peer]
        ]
        calls[:] = [part.call for part in parts]
        return messages.transfer(office, parts, calls, direct)

    def steps() -> Steps[list[Arrival]]:
        delivery.staging.held.append(slot)
        yield from messages.transfer(office, [Message(first, slot, space)], calls, direct)
        heads = yield from delivery.receive_slots(first, slot if parcel is None else None)
        arrivals = yield from delivery.complete(heads, carry)
        yield from delivery.staging.deliver()
        return arrivals

    engine.path = "generic"
    arrivals = delivery.staging.execute(calls, steps(), False, timeout, 1 << 22)
    return arrivals[0].open() if arrivals else None
