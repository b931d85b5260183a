"""Decides who is in a group, from one rebuild to the next.

Only the hub decides, so two halves never both go on. Only its one thread touches this.
"""

import os
import socket
from collections.abc import Callable, Iterable
from functools import partial
from typing import Protocol

from anycomm._control import membership, network, protocol
from anycomm._control.event_loop import EventLoop
from anycomm._control.faults import name_ranks
from anycomm._control.generation import Generation, Member
from anycomm._control.handshake import HUB_TAG, Credentials

PATIENCE_SECONDS = 10.0
"""After so long, a rebuild says what it is waiting for, or fails if that can never come."""


class Door(Protocol):
    """The entrance, as the roster sees it."""

    @property
    def newcomers(self) -> list[Member]:
        """Those that are ready to be admitted, the earliest first."""

    @property
    def may_have_more(self) -> bool: ...

    def set_terms(self, terms: membership.Terms) -> None: ...

    def formed(self, members: list[Member], left_out: list[Member]) -> None: ...

    def ended(self) -> None:
        """The group has no member left."""


class Roster:
    """`on_idle` is called whenever a generation has ended."""

    def __init__(self, loop: EventLoop, secret: bytes, on_idle: Callable[[], None]) -> None:
        self._loop, self._secret, self._on_idle = loop, secret, on_idle
        self.entrance: Door | None = None
        self.generations: set[Generation] = set()
        self.current: Generation | None = None
        self._votes: dict[int, membership.Rebuild] = {}  # by rank in the current generation
        self._ballot = 0  # tells a timer whether its rebuild is still the one under way
        self._overdue = False
        self._announced = False  # that newcomers are waiting

    def open(
        self, members: list[Member], listener: socket.socket, tag: str = HUB_TAG
    ) -> Generation:
        credentials = Credentials(tag, len(members), self._secret)
        self.current = Generation(self._loop, self, credentials, listener, members)
        self.generations.add(self.current)
        self._votes.clear()
        return self.current

    def form(self, members: list[Member], newcomers: list[Member]) -> None:
        """Open a generation where all these can reach it, and send them there.

        Whoever else is living is left out. If it raises OSError, nothing has changed.
        """
        everyone, tag = [*members, *newcomers], os.urandom(16).hex()
        used = [member.connection.own_address for member in everyone]
        routed = [address for address in used if address and not network.is_loopback(address)]
        listener, place, host = network.listen_for_session(routed if any(used) else None)
        left_out = []
        if old := self.current:
            for rank in sorted(old.living.difference(self._votes)):
                left_out.append(old.members[rank])
                old.leave_out(rank)
            old.living.clear()
        self.open(everyone, listener, tag)
        if self.entrance:
            self.entrance.formed(everyone, left_out)
        self._announced = False
        for rank, member in enumerate(everyone):
            formed = membership.Formed(
                t="formed",
                rank=rank,
                size=len(everyone),
                newcomer=rank >= len(members),
                tag=tag,
                place=place,
                host=host if network.is_loopback(used[rank]) else None,
            )
            member.send(formed)

    @property
    def _newcomers(self) -> list[Member]:
        return self.entrance.newcomers if self.entrance else []

    def newcomers_changed(self) -> None:
        if self.current and self._announced != bool(self._newcomers):
            self._announced = not self._announced
            self._send(
                self.current.living, membership.Newcomers(t="newcomers", waiting=self._announced)
            )
        self._decide()

    def _send(self, ranks: Iterable[int], message: protocol.Outgoing) -> None:
        assert self.current
        for rank in filter(self.current.has_joined, ranks):
            self.current.members[rank].send(message)

    # What a generation reports

    def joined(self, member: Member) -> None:
        if self._announced:
            member.send(membership.Newcomers(t="newcomers", waiting=True))

    def receive(self, generation: Generation, rank: int, message: protocol.Message) -> None:
        if message["t"] == "resign":
            if generation.is_newest(rank):  # else it is only closing what it has rebuilt
                self.remove(generation.members[rank])
        elif generation is not self.current or rank not in generation.living:
            return
        elif message["t"] == "rebuild":
            self._vote(rank, protocol.parse(message, membership.Rebuild))
        elif message["t"] == "expired":
            self._expire(rank)
        elif self.entrance:
            self.entrance.set_terms(protocol.parse(message, membership.Terms))

    def remove(self, member: Member, reason: str = "ended before it had joined") -> None:
        """It has died, or resigned."""
        if member.place is None:
            return
        (generation, rank), member.place = member.place, None
        generation.remove(rank, reason)
        if generation is self.current:
            self._votes.pop(rank, None)
            self._decide()
            self._end_if_empty()
        if not generation.in_use:
            self.discard(generation)

    def discard(self, generation: Generation) -> None:
        if generation not in self.generations:
            return
        self.generations.remove(generation)
        generation.close()
        if generation is self.current:
            generation.living.clear()
            self._end_if_empty()
        self._on_idle()

    def _end_if_empty(self) -> None:
        if self.current and not self.current.living:
            self.current, self._announced = None, False
            self._votes.clear()
            if self.entrance:
                self.entrance.ended()

    # Rebuilding

    def _vote(self, rank: int, vote: membership.Rebuild) -> None:
        if not self._votes:
            self._ballot, self._overdue = self._ballot + 1, False
            self._loop.later(PATIENCE_SECONDS, partial(self._review, self._ballot))
        self._votes[rank] = vote
        self._decide()

    def _decide(self) -> None:
        """Once all the living have voted, only a lack of ranks is a reason to wait."""
        if not self.current or not self._votes or len(self._votes) < len(self.current.living):
            return
        if not self._lacking():
            self._rebuild()
        elif self._overdue and not (self.entrance and self.entrance.may_have_more):
            self._fail(list(self._votes), f"{self._shortfall()}, and no more can join")

    def _expire(self, rank: int) -> None:
        assert self.current
        if rank not in self._votes:
            return
        absent = sorted(self.current.living.difference(self._votes))
        if len(self._votes) > len(absent) and not self._lacking():
            self._rebuild()
        else:
            self._fail([rank] if absent else list(self._votes), self._obstacle(), absent=absent)

    def _review(self, ballot: int) -> None:
        if ballot == self._ballot and self._votes:
            self._overdue = True
            self._decide()
        if ballot == self._ballot and self._votes:
            self._send([min(self._votes)], membership.Delayed(t="delayed", text=self._obstacle()))

    def _lacking(self) -> int:
        wanted = max(vote["min_size"] for vote in self._votes.values())
        return max(wanted - len(self._votes) - len(self._newcomers), 0)

    def _shortfall(self) -> str:
        there = len(self._votes) + len(self._newcomers)
        return f"it has {there} of the {there + self._lacking()} ranks that min_size asks for"

    def _obstacle(self) -> str:
        assert self.current
        if not (absent := self.current.living.difference(self._votes)):
            return self._shortfall()
        text = f"{name_ranks(absent)} did not call it"
        if len(self._votes) <= len(absent):
            return f"{text}, and {name_ranks(self._votes)} can't go on without a majority"
        return f"{text}, and {self._shortfall()}" if self._lacking() else text

    def _fail(
        self,
        voters: list[int],
        text: str,
        error: str = "CommTimeoutError",
        absent: Iterable[int] = (),
    ) -> None:
        for rank in voters:
            del self._votes[rank]
        self._send(voters, protocol.Failed(t="failed", error=error, ranks=[*absent], text=text))

    def _rebuild(self) -> None:
        old, votes, newcomers = self.current, self._votes, self._newcomers
        assert old
        broken = old.session.has_faults or any(vote["broken"] for vote in votes.values())
        if len(votes) == len(old.members) and not (newcomers or broken):
            self._send(votes, membership.Unchanged(t="unchanged"))
            votes.clear()
            return
        try:
            self.form([old.members[rank] for rank in sorted(votes)], newcomers)
        except OSError as error:
            self._fail(list(votes), f"the hub can't listen for its ranks ({error})", "CommError")
