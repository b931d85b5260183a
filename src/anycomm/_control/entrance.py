"""Where processes that were started apart ask the hub to join a group.

Those with a rank found it, once all have come. Those without wait as newcomers for a rebuild.
"""

import itertools
import socket
from collections.abc import Callable

from anycomm._control import handshake, membership, protocol, sockets
from anycomm._control.event_loop import EventLoop
from anycomm._control.faults import name_ranks
from anycomm._control.generation import Member
from anycomm._control.handshake import RefusedError
from anycomm._control.protocol import Hello, Welcome
from anycomm._control.roster import Roster
from anycomm._control.server import Connection, Handler, RankServer

MOST_NEWCOMERS = 256
"""So many may wait, besides as many processes as the group was founded with."""


class EntranceServer(RankServer):
    """It admits whoever has the secret, under a number of its own choosing, and never completes."""

    def __init__(self, loop: EventLoop, secret: bytes, size: int, handler: Handler) -> None:
        super().__init__(loop, handshake.entrance_credentials(secret), handler, link_timeout=60.0)
        self._expected, self._numbers = size, itertools.count()

    def _welcome(self, connection: Connection, hello: Hello) -> tuple[int, Welcome]:
        if not self._credentials.secret and connection.sock.family != socket.AF_UNIX:
            raise RefusedError("it gave a token, and the group has none; give all the same one")
        try:
            welcome = handshake.welcome(self._credentials, connection.challenge, hello, ())
        except RefusedError:
            raise RefusedError("its token or invitation is not the group's") from None
        if len(self.connected) >= self._expected + MOST_NEWCOMERS:
            raise RefusedError(f"{len(self.connected)} processes are waiting already")
        return next(self._numbers), welcome


class Entrance:
    """`tell` sends to the entrance's owner, and `on_idle` is called when a process has left."""

    def __init__(
        self,
        loop: EventLoop,
        request: membership.OpenEntrance,
        listeners: list[socket.socket],
        roster: Roster,
        tell: Callable[[protocol.Outgoing], None],
        on_idle: Callable[[], None],
    ) -> None:
        self._roster, self._tell, self._on_idle = roster, tell, on_idle
        self._size, self._owner = request["size"], request["owner"]
        self._server = EntranceServer(loop, bytes.fromhex(request["secret"]), self._size, self)
        self._open = True
        self._members: dict[int, Member] = {}  # by the server's number, once they have asked
        self._founders: dict[int, Member] = {}  # by rank
        self._newcomers: dict[Member, bool] = {}  # in their order, each with whether it is ready
        self._terms: membership.Terms | None = None
        # These two are only for a launcher's ranks.
        self._absent: set[int] = set()
        self._last_group: set[int | None] = set()
        for listener in listeners:
            self._server.listen(listener)

    @property
    def in_use(self) -> bool:
        return bool(self._members)

    def close(self, why: str) -> None:
        """Those that are on their way into a generation keep their connections."""
        self._open = False
        self._server.stop_listening()
        self._send_away([*self._founders.values(), *self._newcomers], "CommError", why)
        for number in self._server.connected.keys() - self._members.keys():
            self._server.dismiss(number, protocol.Refused(t="refused", reason=why, may_pass=True))
        self._roster.newcomers_changed()

    def absent(self, rank: int) -> None:
        self._absent.add(rank)
        self._found_if_complete()
        self._roster.newcomers_changed()

    # What the roster asks

    @property
    def newcomers(self) -> list[Member]:
        return [member for member, ready in self._newcomers.items() if ready]

    @property
    def may_have_more(self) -> bool:
        if self._owner != "launcher" or not self._roster.current:
            return self._open
        known = len(self._roster.current.living) + len(self.newcomers) + len(self._absent)
        return known < self._size

    def set_terms(self, terms: membership.Terms) -> None:
        if self._terms is None:
            for member in self._newcomers:
                member.send(terms)
        self._terms = terms

    def formed(self, members: list[Member], left_out: list[Member]) -> None:
        self._founders.clear()
        for member in members:
            self._newcomers.pop(member, None)
        if self._owner == "launcher":
            inside, outside = (
                [member.process for member in some if member.process is not None]
                for some in (members, left_out)
            )
            self._last_group = {*inside}
            self._tell(membership.Members(t="members", processes=inside, left_out=outside))

    def ended(self) -> None:
        self._terms = None
        why = "the group ended before a rebuild had admitted this process"
        if self._owner == "rank 0":
            self.close(why)
        elif self._owner == "invitation":
            self._send_away(list(self._newcomers), "CommError", why)
        else:  # the program may call init again
            self._founders = {member.asked_rank: member for member in self._newcomers}
            self._newcomers.clear()

    # What the server reports

    def joined(self, number: int) -> None:
        pass

    def receive(self, number: int, message: protocol.Message) -> None:
        member = self._members.get(number)
        if member is None:
            self._enter(number, protocol.parse(message, membership.Enter))
        elif message["t"] == "ready":
            if member in self._newcomers:
                self._newcomers[member] = True
                self._roster.newcomers_changed()
        else:
            protocol.parse(message, protocol.Expired)
            self._expire(member)

    def left(self, number: int, reason: str | None) -> None:
        member = self._members.pop(number, None)
        if member is not None and member.link == (self._server, number):
            member.link = None
            self._roster.remove(member)
            if self._newcomers.pop(member, False):
                self._roster.newcomers_changed()
            if self._is_founder(member):
                self._lose_founder(member.asked_rank)
        self._on_idle()

    # Founders and newcomers

    def _enter(self, number: int, request: membership.Enter) -> None:
        rank, replaces = request["rank"], (request["process"] or 0) >= self._size
        if replaces and self._roster.current:
            rank = None
        if refusal := self._refusal(rank, request["size"]):
            self._server.last_refusal = refusal["reason"]
            self._server.dismiss(number, refusal)
            return
        link_timeout = sockets.link_timeout(2 * request["link_timeout"])  # within its bounds
        member = self._members[number] = Member(link_timeout, request["process"])
        member.link, member.asked_rank = (self._server, number), request["rank"] or 0
        if rank is not None:
            self._founders[rank] = member
            self._found_if_complete()
            return
        self._newcomers[member] = False
        if self._terms:
            member.send(self._terms)

    def _refusal(self, rank: int | None, size: int | None) -> protocol.Refused | None:
        group, may_pass = self._roster.current, False
        if rank is None:
            return None
        if group and (rank not in group.living or group.session.has_faults):
            reason = "the group has formed already; with no rank, it would wait as a newcomer"
            may_pass = True
        elif size not in (None, self._size):
            reason = f"it asked for a size of {size}, and the group's is {self._size}"
        elif group or rank in self._founders:
            reason = f"rank {rank} is taken; give each process its own, or none to be a newcomer"
        elif not 0 <= rank < self._size:
            reason = f"it asked for rank {rank}, and the group's size is {self._size}"
        else:
            return None
        may_pass |= self._owner == "launcher"  # its ranks are unique, and so this is a later init
        return protocol.Refused(t="refused", reason=reason, may_pass=may_pass)

    def _is_founder(self, member: Member) -> bool:
        return self._founders.get(member.asked_rank) is member

    def _missing(self) -> list[int]:
        here = self._founders.keys() | self._absent
        return [rank for rank in range(self._size) if rank not in here]

    def _found_if_complete(self) -> None:
        founders = self._founders
        if not founders or len(founders) + len(self._absent) < self._size or self._missing():
            return
        # Replacements alone would run the program from its start, after all its ranks had failed.
        if not self._last_group or any(m.process in self._last_group for m in founders.values()):
            self._roster.form([founders[rank] for rank in sorted(founders)], [])

    def _expire(self, member: Member) -> None:
        if member in self._newcomers:
            cause = "no member called rebuild" if self._roster.current else "it has not formed"
            self._send_away([member], "CommTimeoutError", f"the group did not admit it: {cause}")
            self._roster.newcomers_changed()
        elif self._is_founder(member):
            missing, refusal = self._missing(), self._server.last_refusal
            when = f"before the timeout of rank {member.asked_rank}"
            text = f"{name_ranks(missing)} of {self._size} did not come {when}"
            text += f"; a process was turned away as {refusal}" if refusal else ""
            self._send_away(list(self._founders.values()), "CommTimeoutError", text, missing)

    def _lose_founder(self, rank: int) -> None:
        del self._founders[rank]
        if self._owner != "launcher":  # which starts another, or says that it won't
            text = f"rank {rank} ended or was interrupted while it waited for the others"
            self._send_away(list(self._founders.values()), "PeerLostError", text, [rank])

    def _send_away(
        self, members: list[Member], error: str, text: str, ranks: list[int] | None = None
    ) -> None:
        leaving = set(members)
        self._founders = {r: m for r, m in self._founders.items() if m not in leaving}
        for member in members:
            self._newcomers.pop(member, None)
        failure = protocol.Failed(t="failed", error=error, ranks=ranks or [], text=text)
        for member in members:
            if member.link:
                self._server.dismiss(member.link[1], failure)
