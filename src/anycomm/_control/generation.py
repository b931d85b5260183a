"""The hub's end of one communicator and its children: a session, and the ranks' connections to it.

Each rebuild makes a new generation. The old one lasts while its children keep connections to it.
"""

import socket
from typing import Protocol

from anycomm._control import membership, network, protocol
from anycomm._control.event_loop import Action, EventLoop
from anycomm._control.handshake import Credentials
from anycomm._control.server import Connection, RankServer
from anycomm._control.session import Session

_FOR_THE_ROSTER = ("rebuild", "expired", "resign", "terms")


class Member:
    """A process. It moves from one connection to the next, and is alive while its newest is."""

    def __init__(self, link_timeout: float, process: int | None = None) -> None:
        self.link_timeout = link_timeout
        self.process = process
        """The launcher's number for it."""
        self.asked_rank = 0
        """At the entrance."""
        self.link: tuple[RankServer, int] | None = None
        """The server of its newest connection, and its number there."""
        self.place: tuple[Generation, int] | None = None
        """The newest generation that it has been given a rank in, and that rank."""

    @property
    def connection(self) -> Connection:
        assert self.link
        server, number = self.link
        return server.connected[number]

    def send(self, message: protocol.Outgoing) -> None:
        if self.link:
            server, number = self.link
            server.send([number], message)


class Keeper(Protocol):
    """The roster, as a generation sees it."""

    def joined(self, member: Member) -> None: ...

    def receive(self, generation: "Generation", rank: int, message: protocol.Message) -> None: ...

    def remove(self, member: Member) -> None: ...

    def discard(self, generation: "Generation") -> None: ...


class Generation:
    def __init__(
        self,
        loop: EventLoop,
        keeper: Keeper,
        credentials: Credentials,
        listener: socket.socket,
        members: list[Member],
    ) -> None:
        self._loop, self._keeper, self.members = loop, keeper, members
        self.living = set(range(len(members)))
        """The ranks that are alive and have not resigned, whether or not they have joined yet."""
        self.leased = False
        """Rank 0 is still sending ranks here."""
        self._left_out: set[int] = set()
        host = network.host_label(network.host_key())
        self._server = RankServer(loop, credentials, self, members[0].link_timeout, host)
        self.session = Session(len(members), self._server.send, self._later)
        self._server.listen(listener)
        for rank, member in enumerate(members):
            member.place = self, rank

    def has_joined(self, rank: int) -> bool:
        return rank in self._server.taken

    def is_newest(self, rank: int) -> bool:
        """Whether that rank's process has yet to join a later generation."""
        return self.members[rank].link == (self._server, rank)

    @property
    def in_use(self) -> bool:
        """Whether a rank is connected, or is on its way from an earlier connection."""
        if self.leased or self._server.connected:
            return True
        return any(self.members[rank].link for rank in self.living)

    def remove(self, rank: int, reason: str) -> None:
        """`reason` is for the other ranks, if this one has not come and so can't be seen to go."""
        self.living.discard(rank)
        if not self.has_joined(rank):
            self._server.taken.add(rank)
            self.session.lost([rank], reason)
        if self._server.complete:
            self._server.stop_listening()

    def leave_out(self, rank: int) -> None:
        """It stays connected, since a reset could destroy the message before it has been read."""
        reason = "did not come to a rebuild in time, and the others went on"
        text = f"rank {rank} was left out of a rebuild, because it did not come in time"
        self.members[rank].send(membership.LeftOut(t="left_out", text=text))
        self.members[rank].place = None
        if self.has_joined(rank):
            self._left_out.add(rank)
            self.session.left(rank, reason)
        self.remove(rank, reason)

    def close(self) -> None:
        self._server.close()

    def _later(self, seconds: float, action: Action) -> None:
        def run() -> None:
            try:
                action()
            except Exception:  # its ranks lose the hub, and the other sessions go on
                self._keeper.discard(self)

        self._loop.later(seconds, run)

    # What the RankServer reports

    def joined(self, rank: int) -> None:
        self.members[rank].link = self._server, rank
        self.session.joined(rank)
        self._keeper.joined(self.members[rank])

    def receive(self, rank: int, message: protocol.Message) -> None:
        if rank in self._left_out:
            return
        if message["t"] in _FOR_THE_ROSTER:
            self._keeper.receive(self, rank, message)
            return
        self.session.receive(rank, message)
        if message["t"] == "closing" and message["group"] == 0 and rank in self.living:
            self._keeper.remove(self.members[rank])

    def left(self, rank: int, reason: str | None) -> None:
        member = self.members[rank]
        if rank not in self._left_out:
            self.session.left(rank, reason)
        if self.is_newest(rank):
            member.link = None
            self._keeper.remove(member)
        if not self.in_use:
            self._keeper.discard(self)
