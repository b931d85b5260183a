"""Messages between two ranks. Each is posted once it has been checked, as far as it will be."""

import time
from collections import deque
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from anycomm._control.faults import Fault
from anycomm._lib import arguments
from anycomm._lib.engine import Engine
from anycomm._lib.group import Condition
from anycomm._lib.spaces import HOST, Space
from anycomm._lib.staging import Staging
from anycomm._lib.tasks import Steps
from anycomm._lib.work import Finished
from anycomm._native.fast import pause
from anycomm._native.recorder import Call
from anycomm.plugin import Buffer, Handle

Named = tuple[Any, Any, str, str]
"""An array and a peer as they were passed, and what to call them in an error."""


def named(pairs: Iterable[tuple[Any, int]], name: str) -> list[Named]:
    items = list(pairs) if isinstance(pairs, Iterable) else [None]
    result = []
    for at, pair in enumerate(items):
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TypeError(f"{name} is a list of (array, peer) pairs")
        result.append((pair[0], pair[1], f"{name}[{at}]", f"the peer of {name}[{at}]"))
    return result


class Message:
    __slots__ = ("call", "data", "offered", "space")

    def __init__(self, call: Call, data: Buffer, space: Space) -> None:
        self.call, self.data, self.space = call, data, space
        self.offered = False


class PostOffice:
    """A communicator's messages that can't be posted yet, in order for each peer and direction."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.queues: dict[tuple[int, bool], deque[Message]] = {}
        self._contacted: set[int] = set()

    def start(
        self,
        sends: Sequence[Named],
        recvs: Sequence[Named],
        result: Any,
        async_op: bool,
        timeout: float | None,
    ) -> Any:
        engine = self.engine
        engine.ready()
        arguments.check_timeout(timeout)
        device, size, rank = engine.device, engine.size, engine.rank
        dsts = [arguments.check_rank(item[1], item[3], size) for item in sends]
        srcs = [arguments.check_rank(item[1], item[3], size) for item in recvs]
        sources = [arguments.Operand(item[0], item[2], device) for item in sends]
        targets = [arguments.destination(item[0], item[2], device) for item in recvs]
        if not sends and not recvs:
            return Finished(result) if async_op else result
        if len(sends) + len(recvs) > 1:
            arguments.check_apart(targets, sources)
        direct = engine.direct(async_op)
        if rank in dsts or rank in srcs:
            self._check_own(
                dsts.count(rank), srcs.count(rank), engine.stream_ordered or not async_op
            )
        views = [operand.view for operand in sources + targets]
        staging = Staging(engine, engine.links[0], views, True)
        space = staging.space
        buffers = [staging.source(o.view) for o in sources] + [staging.target(o) for o in targets]
        if space is not HOST and not engine.stream_ordered:
            # Not a step of the task, or a later message could overtake these.
            engine.run([engine.aside("synchronize")], space.settle(), timeout, 0, None)
        ops = ["send"] * len(sends) + ["recv"] * len(recvs)
        messages = [
            Message(engine.note(op, view.dtype, view.shape, None, -1, peer), data, space)
            for op, view, data, peer in zip(ops, views, buffers, dsts + srcs, strict=True)
        ]
        calls = [message.call for message in messages]

        def steps() -> Steps[Any]:
            yield from transfer(self, messages, calls, direct)
            yield from staging.deliver()
            return result

        engine.path = "native"
        nbytes = sum([data.nbytes for data in buffers])
        return staging.execute(calls, steps(), async_op, timeout, nbytes)

    def must_meet(self, call: Call) -> bool:
        """NCCL's first message to a peer blocks the host until it comes, so we wait for it."""
        if self.engine.ledger.holds_messages:
            return True
        return self.engine.stream_ordered and call.lane not in self._contacted

    def contacted(self, call: Call) -> None:
        self._contacted.add(call.lane)

    def cleared(self, message: Message) -> bool:
        engine, call = self.engine, message.call
        board = engine.board
        if board is None:
            return not engine.ledger.holds_messages or engine.ledger.verified(call)
        if not call.sending:
            if not board.wait_offered(call.peer, 0):
                return False
            return board.accept(call) or engine.differs(call)
        if not message.offered:
            if not board.wait_room(call.peer, 0):
                return False
            board.offer(call, True)
            message.offered = True
        return not engine.rendezvous or board.wait_accepted(call.peer, 0)

    def sleep(self, message: Message, seconds: float) -> None:
        """Until the message may be cleared."""
        engine, call = self.engine, message.call
        board = engine.board
        if board is None:
            Condition(engine, partial(engine.ledger.verified, call)).wait(seconds)
        elif not call.sending:
            board.wait_offered(call.peer, seconds)
        else:
            (board.wait_accepted if message.offered else board.wait_room)(call.peer, seconds)

    def _check_own(self, sends: int, recvs: int, must_finish: bool) -> None:
        rank = self.engine.rank
        waiting = [len(self.queues.get((rank, sending), ())) for sending in (True, False)]
        surplus = waiting[0] + sends - waiting[1] - recvs
        if must_finish and surplus and (sends if surplus > 0 else recvs):
            raise ValueError(
                f"rank {rank} is its own peer, with nothing to match the message, so the call "
                "could never return; put the send and the receive in one exchange"
            )

    def match_own(self) -> None:
        engine = self.engine
        sends, recvs = (self.queues.get((engine.rank, sending)) for sending in (True, False))
        while sends and recvs:
            send, recv = sends.popleft(), recvs.popleft()
            if send.call.signature != recv.call.signature:
                both = " against ".join(engine.describe(end.call) for end in (send, recv))
                text = f"rank {engine.job.rank}'s message to itself differs: {both}"
                engine.job.report(Fault("mismatch", [engine.job.rank], text))
                raise engine.error()
            (send.space if recv.space is HOST else recv.space).copy(recv.data, send.data)
            send.offered = recv.offered = True


class Batch:
    """A handle on one call's messages. `calls` shrinks as they complete."""

    def __init__(
        self, office: PostOffice, messages: list[Message], calls: list[Call], inline: bool
    ) -> None:
        self._office, self._calls = office, calls
        self._inline = inline and len(messages) == 1
        self._waiting = messages
        self._posted: list[tuple[Handle, list[Message]]] = []
        self._nbytes = sum([message.data.nbytes for message in messages])
        self._moved_at = 0.0
        queues = office.queues
        for message in messages:
            key = message.call.peer, message.call.sending
            if key not in queues:
                queues[key] = deque()
            queues[key].append(message)

    def done(self) -> bool:
        if self._waiting:
            self._release()
        for entry in list(self._posted):
            if entry[0].done():
                self._posted.remove(entry)
                self._complete(entry[1])
        return not self._waiting and not self._posted

    def _complete(self, messages: list[Message]) -> None:
        self._moved_at = 0.0
        for message in messages:
            self._calls.remove(message.call)

    def _release(self) -> None:
        office = self._office
        engine = office.engine
        cleared, waiting = [], []
        for message in self._waiting:
            call = message.call
            queue = office.queues[call.peer, call.sending]
            if call.peer == engine.rank:
                office.match_own()
                if message.offered:
                    self._complete([message])
                    continue
            elif queue[0] is message and office.cleared(message):
                cleared.append(queue.popleft())
                continue
            waiting.append(message)
        self._waiting = waiting
        if cleared:
            self._moved_at = 0.0
            if (handle := _post(engine, cleared, self._inline)) is None:
                self._complete(cleared)
            else:
                self._posted.append((handle, cleared))

    def wait(self, seconds: float) -> bool:
        office = self._office
        end = time.monotonic() + seconds
        while not self.done():
            now = time.monotonic()
            if now >= end:
                return False
            self._moved_at = self._moved_at or now
            first = self._waiting[0].call if self._waiting else None
            if first is None and (wait := getattr(self._posted[0][0], "wait", None)):
                # Other handles may need polling to move at all.
                if wait(end - now if len(self._posted) == 1 else min(end - now, 1e-3)):
                    self._complete(self._posted.pop(0)[1])
            elif (
                first is not None
                and not self._posted
                and len(self._waiting) == 1
                and first.peer != office.engine.rank
                and office.queues[first.peer, first.sending][0] is self._waiting[0]
            ):
                office.sleep(self._waiting[0], end - now)
                return self.done()
            else:
                pause(now - self._moved_at, self._nbytes)
        return True


def _post(engine: Engine, messages: Sequence[Message], inline: bool) -> Handle | None:
    sends = [(m.data, m.call.peer) for m in messages if m.data.nbytes and m.call.sending]
    recvs = [(m.data, m.call.peer) for m in messages if m.data.nbytes and not m.call.sending]
    engine.exposed = True
    if not inline or not engine.rendezvous:
        return engine.links[0].post(sends, recvs, messages[0].space.stream, False)
    inside, engine.inside = engine.inside, True
    handle = engine.links[0].post(sends, recvs, messages[0].space.stream, True)
    engine.inside = inside
    return handle


def transfer(
    office: PostOffice, messages: list[Message], calls: list[Call], direct: bool
) -> Steps[None]:
    """Move messages. They take their place in the order when this is first stepped."""
    engine = office.engine
    if not engine.stream_ordered:
        if engine.ledger.holds_messages:
            engine.flush()
        met = engine.board is not None or engine.ledger.holds_messages
        yield Batch(office, messages, calls, direct and met)
        return
    # On a stream they must be enqueued as one group, or each could wait for the next.
    own = [message for message in messages if message.call.peer == engine.rank]
    messages = [message for message in messages if message.call.peer != engine.rank]
    for message in messages:
        if office.must_meet(message.call):
            engine.flush()
            yield Condition(engine, partial(engine.ledger.verified, message.call))
            if message.data.nbytes:
                office.contacted(message.call)
    if own:
        yield Batch(office, own, [message.call for message in own], False)
    if messages:
        _post(engine, messages, False)
