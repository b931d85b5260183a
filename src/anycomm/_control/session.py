"""What the hub does for the ranks of one generation: gathers, comparing calls, diagnosis.

Sessions share nothing: each has its own rank numbers, groups and faults. Only the hub's one thread
touches them.
"""

import binascii
import itertools
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

from anycomm._control import diagnosis, protocol
from anycomm._control.faults import Fault, name_ranks
from anycomm._control.protocol import Answer, Message, Outgoing

ANSWER_SECONDS = 0.5
"""How long ranks get to answer a query."""
OUTLINE_SECONDS = 1.0
"""How much longer they get to list a container's leaves."""
EXTENSION_RANKS = 500
"""For every so many ranks that are asked they get half as long again, while answers still come."""
MOST_BROADCASTS = 8
"""So many faults go to every rank. When all ranks fail, each in its own words, passing them all on
would be quadratic, so a later one goes only to the groups that no other has broken."""
STRAGGLER_SECONDS = 2.0
"""How long a mismatch waits for the slower ranks' calls, so that its error can show them all."""
BATCH_SECONDS = 0.05
"""Ranks that start to close within this time are announced in one message."""

_ACCEPTED: dict[str, type] = {
    "answer": Answer,
    "status": protocol.Status,
    "fault": protocol.FaultNotice,
    "dump": protocol.Dump,
    "ping": protocol.Ping,
    "open": protocol.Open,
    "gather": protocol.Gather,
    "log": protocol.Log,
    "differs": protocol.Differs,
    "probing": protocol.Probing,
    "sent": protocol.Sent,
    "timeout": protocol.Timeout,
    "closing": protocol.Closing,
    "closed": protocol.Closed,
}


class Lane:
    """Compares the signatures of one sequence of calls: a group's collectives or a pair's messages.

    A signature is 8 bytes. Ranks report theirs in batches, each at its own pace.
    """

    def __init__(self, ranks: list[int]) -> None:
        self.counts = dict.fromkeys(ranks, 0)
        """How many calls each rank has reported."""
        self.verified = 0
        """How many calls all ranks have reported and agree on."""
        self.differs: int | None = None
        """The number of the first call that is known to differ."""
        self.least = 0
        """How many calls all ranks have reported."""
        self._slowest = len(ranks)  # how many ranks have reported no more than that
        self._ahead = bytearray()  # the signatures from `verified` on, as first reported

    def add(self, rank: int, signatures: bytes) -> None:
        count = self.counts[rank]
        self.counts[rank] += len(signatures) // 8
        start = 8 * (count - self.verified)
        known = self._ahead[start : start + len(signatures)]
        if not signatures.startswith(known):
            pairs = enumerate(zip(known, signatures, strict=False))
            index = count + next(at for at, (old, new) in pairs if old != new) // 8
            self.differs = index if self.differs is None else min(index, self.differs)
        self._ahead += signatures[len(known) :]
        self._slowest -= count == self.least
        if self._slowest <= 0:
            self.least = least = min(self.counts.values())
            verified = least if self.differs is None else min(least, self.differs)
            del self._ahead[: 8 * (verified - self.verified)]
            self.verified = verified
            self._slowest = sum(count == least for count in self.counts.values())


class Gather(NamedTuple):
    ranks: list[int]
    given: dict[int, str]


class Group:
    """The hub's record of one communicator."""

    def __init__(self, id: int, members: list[int]) -> None:
        self.id, self.members = id, members
        self._members = set(members)
        self.gathers: dict[int | None, Gather] = {}
        """Those under way: one among all the members, and any among some, by their first."""
        self.lanes: dict[int, Lane] = {}
        self.closing: dict[int, protocol.Closing] = {}
        self.closed: set[int] = set()
        self.unannounced: list[int] = []
        self.failing = False  # a fault has been sent, or is being diagnosed
        self.broken = False  # a fault has been sent

    def break_by(self, fault: Fault) -> bool:
        """Whether this is the first fault that concerns it."""
        if self.broken or self._members.isdisjoint(fault.ranks):
            return False
        self.failing = self.broken = True
        return True

    def ranks_of(self, lane: int) -> list[int]:
        """A negative lane is the collectives'; any other is sender * size + receiver."""
        if lane < 0:
            return self.members
        return [self.members[end] for end in divmod(lane, len(self.members))]


class Session:
    def __init__(
        self,
        size: int,
        send: Callable[[Iterable[int], Outgoing], None],
        later: Callable[[float, Callable[[], None]], None],
    ) -> None:
        self._send, self._later = send, later
        self._groups = {0: Group(0, list(range(size)))}
        self._present: set[int] = set()
        self._statuses: dict[int, protocol.Status] = {}
        self._faults: dict[str, Fault] = {}  # by text
        self._losses: dict[str, list[int]] = {}
        self._queries: dict[int, Callable[[int, Answer], None]] = {}
        self._numbers = itertools.count()

    @property
    def has_faults(self) -> bool:
        return bool(self._faults or self._losses)

    def joined(self, rank: int) -> None:
        self._present.add(rank)
        for fault in itertools.islice(self._faults.values(), MOST_BROADCASTS):
            self._send([rank], protocol.FaultNotice(t="fault", fault=fault))

    def left(self, rank: int, reason: str | None) -> None:
        self._present.discard(rank)
        if reason:
            self.lost([rank], reason)

    def lost(self, ranks: list[int], reason: str) -> None:
        """Announce a loss. Ranks lost in one turn of the event loop are named in one fault."""

        def announce() -> None:
            gone = self._losses.pop(reason)
            self._fail(diagnosis.loss(gone, reason, self._statuses))

        if reason not in self._losses:
            self._later(0, announce)
        self._losses.setdefault(reason, []).extend(ranks)

    def receive(self, rank: int, message: Message) -> None:
        """Check a message, and pass it to the `_on_` method for its type."""
        if message["t"] not in _ACCEPTED:
            raise protocol.WireError(f"a rank can't send a message of type {message['t'][:40]!r}")
        protocol.parse(message, _ACCEPTED[message["t"]])
        handler = getattr(self, f"_on_{message['t']}")
        if "group" not in message:
            handler(rank, message)
        elif group := self._groups.get(message["group"]):
            handler(rank, message, group)

    def _fail(self, fault: Fault) -> None:
        if fault.text in self._faults:
            return
        self._faults[fault.text] = fault
        broken = [group for group in self._groups.values() if group.break_by(fault)]
        notice = protocol.FaultNotice(t="fault", fault=fault)
        if len(self._faults) <= MOST_BROADCASTS:
            self._send(self._present, notice)
        elif broken:
            self._send({rank for group in broken for rank in group.members}, notice)

    def _query(
        self,
        ranks: Iterable[int],
        question: protocol.StateQuery | protocol.CallQuery,
        diagnose: Callable[[dict[int, Answer]], Fault | None],
        seconds: float = ANSWER_SECONDS / 2,
    ) -> None:
        """Question ranks, and send any fault that `diagnose` makes of the timely answers."""
        number, asked = question["query"], self._present.intersection(ranks)
        answers: dict[int, Answer] = {}

        def conclude() -> None:
            if self._queries.pop(number, None) and (fault := diagnose(answers)):
                self._fail(fault)

        def record(rank: int, answer: Answer) -> None:
            answers[rank] = answer
            if len(answers) == len(asked):
                conclude()

        def look(known: int, extensions: int) -> None:
            if extensions and len(answers) > known:
                self._later(ANSWER_SECONDS / 2, partial(look, len(answers), extensions - 1))
            else:
                conclude()

        self._queries[number] = record
        self._send(asked, question)
        self._later(seconds, partial(look, -1, 1 + len(asked) // EXTENSION_RANKS))

    def _on_answer(self, rank: int, message: Answer) -> None:
        if record := self._queries.get(message["query"]):
            record(rank, message)

    def _on_status(self, rank: int, message: protocol.Status) -> None:
        self._statuses[rank] = message

    def _on_fault(self, rank: int, message: protocol.FaultNotice) -> None:
        self._fail(Fault(*message["fault"]))

    def _on_dump(self, rank: int, message: protocol.Dump) -> None:
        self._send(self._present, message)

    def _on_ping(self, rank: int, message: protocol.Ping) -> None:
        self._send([rank], message)

    def _on_open(self, rank: int, message: protocol.Open) -> None:
        if message["id"] in self._groups:
            return
        group = self._groups[message["id"]] = Group(message["id"], message["members"])
        for fault in itertools.islice(self._faults.values(), MOST_BROADCASTS, None):
            if group.break_by(fault):
                self._send(group.members, protocol.FaultNotice(t="fault", fault=fault))

    def _on_gather(self, rank: int, message: protocol.Gather, group: Group) -> None:
        among = message.get("among")
        key = among[0] if among else None
        ranks, given = group.gathers.setdefault(key, Gather(among or group.members, {}))
        given[rank] = message["value"]
        if len(given) == len(ranks):
            values: dict[str, int] = {}
            index = [values.setdefault(given[peer], len(values)) for peer in ranks]
            del group.gathers[key]
            answer = protocol.Gathered(
                t="gathered", group=group.id, values=list(values), index=index
            )
            self._send(ranks, answer)

    def _on_log(self, rank: int, message: protocol.Log, group: Group) -> None:
        number = message["lane"]
        if number not in group.lanes:
            group.lanes[number] = Lane(group.ranks_of(number))
        lane = group.lanes[number]
        verified, differed = lane.verified, lane.differs
        lane.add(rank, binascii.a2b_base64(message["signatures"]))
        if lane.verified > verified:
            notice = protocol.Verified(
                t="verified", group=group.id, lane=number, count=lane.verified
            )
            self._send(lane.counts, notice)
        if lane.differs is None:
            return

        def compare() -> None:
            assert lane.differs is not None
            self._diagnose_mismatch(group, number, lane.differs)

        if lane.least > lane.differs:
            compare()
        elif differed is None:
            self._later(STRAGGLER_SECONDS, compare)

    def _on_probing(self, rank: int, message: protocol.Probing, group: Group) -> None:
        self._send([group.members[peer] for peer in message["peers"]], {**message, "peers": []})

    def _on_sent(self, rank: int, message: protocol.Sent, group: Group) -> None:
        self._send([group.members[message["peer"]]], message)

    def _on_differs(self, rank: int, message: protocol.Differs, group: Group) -> None:
        self._diagnose_mismatch(group, message["lane"], message["number"])

    def _diagnose_mismatch(self, group: Group, lane: int, number: int) -> None:
        if group.failing:
            return
        group.failing = True
        ranks = group.ranks_of(lane)
        question = protocol.CallQuery(
            t="describe", query=next(self._numbers), group=group.id, lane=lane, number=number
        )

        def diagnose(answers: dict[int, Answer]) -> Fault | None:
            fault = diagnosis.mismatch(ranks, lane, number, answers)
            if not (pair := diagnosis.containers_that_differ(answers)):
                return fault
            # An outline may be long, so only two ranks give theirs.
            again = question | {"query": next(self._numbers), "outline": True}
            self._query(
                pair, again, partial(diagnosis.with_first_leaf, fault, pair), OUTLINE_SECONDS
            )
            return None

        self._query(ranks, question, diagnose)

    def _on_timeout(self, rank: int, message: protocol.Timeout, group: Group) -> None:
        if group.failing:
            return
        if message.get("may_leave") and rank in group.closed:
            absent = [peer for peer in group.members if peer not in group.closed]
            self._send([rank], protocol.Closed(t="closed", group=group.id, absent=absent))
            return
        group.failing = not message.get("goes_on")

        def diagnose(answers: dict[int, Answer]) -> Fault | None:
            stall = diagnosis.Stall(answers, self._statuses, self._awaited)
            fault = stall.fault(rank, message, group.members)
            if not message.get("goes_on"):
                return fault
            self._send([rank], protocol.Late(t="late", group=group.id, fault=fault))
            return None

        question = protocol.StateQuery(t="state", query=next(self._numbers))
        self._query(self._present, question, diagnose)

    def _awaited(self, wait: protocol.Wait, states: diagnosis.States) -> list[int]:
        """The ranks that a wait can't end without."""
        group = self._groups.get(wait["group"])
        if group is None or "peers" in wait:
            return list(wait.get("peers", []))
        if wait["name"] == "close":
            return [rank for rank in group.members if rank not in group.closed]
        if group.gathers:  # the others can't join one among all until those among some are over
            gathers = [each for key, each in group.gathers.items() if key is not None]
            return [
                rank
                for ranks, given in gathers or group.gathers.values()
                for rank in ranks
                if rank not in given
            ]
        if wait["name"] == "init":
            return []
        key = str(group.id)
        return [
            rank
            for rank in group.members
            if states.get(rank, {}).get("counts", {}).get(key, 0) <= wait["number"]
        ]

    def _on_closing(self, rank: int, message: protocol.Closing, group: Group) -> None:
        """Pass on a closing rank's call counts, so a peer that waits for a later call can fail."""

        def announce() -> None:
            ranks, group.unannounced = group.unannounced, []
            if staying := [peer for peer in group.members if peer not in group.closed]:
                counts = [(peer, group.closing[peer]) for peer in ranks]
                self._send(staying, protocol.Departed(t="departed", group=group.id, ranks=counts))

        group.closing[rank] = message
        if not group.unannounced:
            self._later(BATCH_SECONDS, announce)
        group.unannounced.append(rank)

    def _on_closed(self, rank: int, message: protocol.Closed, group: Group) -> None:
        group.closed.add(rank)
        if len(group.closed) < len(group.members) or group.failing:
            return
        counts = {peer: closing["collectives"] for peer, closing in group.closing.items()}
        most = max(counts[peer] - said.get("abandoned", 0) for peer, said in group.closing.items())
        if early := [peer for peer, count in counts.items() if count < most]:
            text = f"{name_ranks(early)} closed without making call {most}, which others made"
            self._fail(Fault("lost", early, text, unsettled=True))
        else:
            del self._groups[group.id]
            self._send(group.members, protocol.Closed(t="closed", group=group.id))
