"""Steps on a stream-ordered backend, over one channel.

NCCL runs a communicator's groups one after another, and a group ends only when all its transfers
have. A transfer launched too early would so hold up others that its peer is waiting for. So a stage
launches only what the other end has agreed to launch in its own next group:

    sender:    OFFER      it is in the step that sends this tensor, whose header goes with it
    receiver:  ACCEPT     it is in the step that expects it, and launches nothing until answered
    sender:    CONFIRM    the transfer is in both stages' next groups

A stage launches once it has a confirmed transfer and awaits no answer. It first sends WITHDRAW for
its other offers, which also answers an ACCEPT that is on its way, and repeats them when the group
has finished. So no stage waits for an answer from one that waits for its device, and the groups
that run together match transfer for transfer, as NCCL needs of them in connecting too.

A stage makes its offers before any answer, and answers notices in the order that they came. So
two transfers that cross share a group: each stage has the other's ACCEPT before its CONFIRM.
"""

import struct
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from enum import IntEnum
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from anycomm import _introspect
from anycomm._core.call_log import Call, Lane
from anycomm._core.first_ready import wait_any
from anycomm._core.procedure import Procedure
from anycomm._runtime.group import Group
from anycomm.pipeline._flow import Flow, Send
from anycomm.pipeline._notices import Notices
from anycomm.pipeline._spec import Specs

if TYPE_CHECKING:
    from anycomm import Communicator

_HEAD = struct.Struct("!BB6xQ")  # a Notice, the flow's number, and the offer's; then any header


class Notice(IntEnum):
    OFFER = 0
    ACCEPT = 1
    CONFIRM = 2
    WITHDRAW = 3


class Link(NamedTuple):
    """A step has at most one send and one receive on each."""

    peer: int
    flow: int


class _Offer(NamedTuple):
    number: int
    specs: Specs


class GroupedSteps:
    """All ranks construct one together. `closing` gets what must be closed."""

    def __init__(
        self,
        comm: "Communicator",
        flows: Sequence[Flow],
        peers: Collection[int],
        closing: ExitStack,
    ) -> None:
        self._flows = flows
        self._notices = Notices()
        closing.callback(self._notices.close)  # after the channel, so when every stage is done
        self._channel = closing.enter_context(_introspect.message_channel(comm))
        self._group = _introspect._group(self._channel)
        if comm.size > 1:
            self._notices.connect(self._group, peers)
        self._number = 0
        """Of this stage's latest offers."""
        self._offers: dict[Link, _Offer] = {}
        """The peers' open offers, which may be for a later step of this stage's."""
        # What the current step has yet to agree on.
        self._sends: dict[Link, Send] = {}
        self._recvs: set[Link] = set()

    def refuse_capture(self) -> None:
        executor = self._group.executor
        executor.prepare_to_block(executor.message_driver, "run_communication")

    def run(self, timeout: float | None) -> None:
        for index, flow in enumerate(self._flows):
            if flow.copy_to_self(self._channel, timeout):
                continue
            if flow.recvs:
                self._recvs.add(Link(flow.recvs.popleft(), index))
            if flow.sends:
                send = flow.sends.popleft()
                self._sends[Link(send.dst, index)] = send
        while self._sends or self._recvs:
            with _Agreeing(self, self._group, timeout) as procedure:
                sends, incoming = self._agree(procedure)
            recvs = [(self._flows[link.flow].empty(specs), link.peer) for link, specs in incoming]
            work = self._channel.exchange(sends, recvs, async_op=True, timeout=timeout)
            wait_any([work])
            for (link, specs), value in zip(incoming, work.wait(), strict=True):
                self._flows[link.flow].deliver(value, specs)

    def _agree(
        self, procedure: Procedure
    ) -> tuple[list[tuple[Any, int]], list[tuple[Link, Specs]]]:
        """The next group's sends and receives. Both ends list a pair's in the order confirmed."""
        sends: list[tuple[Any, int]] = []
        incoming: list[tuple[Link, Specs]] = []
        accepted: set[Link] = set()
        self._number += 1
        for link, send in self._sends.items():
            header = self._flows[link.flow].headers.encode(send.header, link.peer)
            self._tell(link, Notice.OFFER, self._number, header)
        for link in self._recvs.intersection(self._offers):
            self._accept(link, accepted)
        while accepted or not (sends or incoming):
            for link, notice, number, header in self._next_notices(procedure):
                if notice == Notice.OFFER:
                    flow = self._flows[link.flow]
                    specs = flow.received.get(link.peer)
                    specs = flow.headers.decode(header, link.peer) if specs is None else specs
                    self._offers[link] = _Offer(number, specs)
                    if link in self._recvs:
                        self._accept(link, accepted)
                elif notice == Notice.ACCEPT:
                    if number == self._number:  # else that offer was withdrawn
                        self._tell(link, Notice.CONFIRM, number)
                        sends.append((self._sends.pop(link).value, link.peer))
                else:
                    specs = self._offers.pop(link).specs
                    accepted.discard(link)
                    if notice == Notice.CONFIRM:
                        self._recvs.remove(link)
                        incoming.append((link, specs))
        for link in self._sends:
            self._tell(link, Notice.WITHDRAW, self._number)
        return sends, incoming

    def _accept(self, link: Link, accepted: set[Link]) -> None:
        self._tell(link, Notice.ACCEPT, self._offers[link].number)
        accepted.add(link)

    def _tell(self, link: Link, notice: Notice, number: int, header: bytes = b"") -> None:
        self._notices.send(link.peer, _HEAD.pack(notice, link.flow, number) + header)

    def _next_notices(self, procedure: Procedure) -> list[tuple[Link, int, int, bytes]]:
        peers = {link.peer for link in (*self._sends, *self._recvs)}
        procedure.wait_for(readable := self._notices.readable(peers))
        found = []
        for peer in peers:
            for record in self._notices.receive(peer, readable):
                notice, flow, number = _HEAD.unpack_from(record)
                found.append((Link(peer, flow), notice, number, record[_HEAD.size :]))
        return found

    def awaited(self, site: Call) -> list["_Awaited"]:
        """The transfers that are not yet agreed. Any thread may ask."""
        group = self._group
        counts = {peer: (got, sent) for peer, sent, got in group.executor.log.message_counts()}
        return [
            _Awaited(
                self._flows[flow].kind,
                sending,
                peer,
                counts.get(peer, (0, 0))[sending],
                group.id,
                site,
            )
            for sending, links in ((False, self._recvs.copy()), (True, self._sends.copy()))
            for peer, flow in sorted(links)
        ]


class _Awaited(NamedTuple):
    """Stands for the message that a transfer will be, where errors look for a Call."""

    kind: str
    sending: bool
    peer: int
    number: int
    group: int
    site: Call
    name: str = "run_communication"
    lane: int = Lane.UNNUMBERED
    refusal: None = None

    def describe(self, members: Sequence[int]) -> str:
        what = f"{self.kind}, {'dst' if self.sending else 'src'}={members[self.peer]}"
        return f"{self.name}({what}){self.site.describe(members).partition('()')[2]}"


class _Agreeing(Procedure):
    """Gives the wait for notices a message's deadline and errors, which name the peers."""

    def __init__(self, steps: GroupedSteps, group: Group, timeout: float | None) -> None:
        super().__init__(group.executor, "synchronize", timeout)
        self._steps = steps

    def calls(self) -> list[Call]:
        own = super().calls()
        return cast(list[Call], self._steps.awaited(own[0])) or own
