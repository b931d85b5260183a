"""The hub's process, which hosts a session for each open `init`, `adopt` and `connect` of a job.

Being a process, it outlives rank 0 and never waits for a rank's GIL. It has one thread, and
imports only the standard library.

A session's rank 0 takes a lease: a connection to the hub's abstract socket, which admits only the
hub's own user. Over it go the session's secret and listener, or an entrance's. The hub ends when it
has no lease and no session left.
"""

import contextlib
import os
import resource
import socket
from collections.abc import Callable

from anycomm._control import membership, protocol, sockets
from anycomm._control.entrance import Entrance
from anycomm._control.event_loop import EventLoop
from anycomm._control.generation import Generation, Member
from anycomm._control.roster import Roster
from anycomm._control.server import SPARE_CONNECTIONS

SPARE_DESCRIPTORS = 64


class Lease:
    """One lease and the group that it opens, which goes on until its last process has left."""

    def __init__(self, loop: EventLoop, sock: socket.socket, on_end: Callable[["Lease"], None]):
        self._loop, self._sock, self._on_end = loop, sock, on_end
        self._decoder = protocol.Decoder(protocol.RANK_LIMIT)
        self._listeners: list[socket.socket] = []  # received, and not yet a server's
        self._roster: Roster | None = None
        self._entrance: Entrance | None = None
        self._first: Generation | None = None  # if the lease opened a session
        self.descriptors = 2
        """About how many it may need."""
        loop.watch(sock, self._read)

    def _read(self) -> None:
        try:
            data, descriptors, _, _ = socket.recv_fds(self._sock, 1 << 16, 2)
            self._listeners += [socket.socket(fileno=descriptor) for descriptor in descriptors]
            for message in self._decoder.feed(data):
                if message["t"] == "bye" and self._entrance:
                    self._entrance.close("the invitation was closed")
                    data = b""
                else:
                    self._receive(message)
        except BlockingIOError:
            return
        except (OSError, ValueError, protocol.WireError):
            data = b""
        if not data:
            self._release()

    def _receive(self, message: protocol.Message) -> None:
        if self._entrance:
            self._entrance.absent(protocol.parse(message, membership.Absent)["rank"])
        elif message["t"] == "entrance":
            asked = protocol.parse(message, membership.OpenEntrance)
            roster = self._open(asked["size"], asked["secret"])
            self._entrance = roster.entrance = Entrance(
                self._loop, asked, self._listeners, roster, self._tell, self._end_if_unused
            )
            self._listeners = []
            self.descriptors += SPARE_CONNECTIONS
        else:
            request = protocol.parse(message, protocol.OpenSession)
            roster = self._open(request["size"], request["secret"])
            members = [Member(request["link_timeout"]) for _ in range(request["size"])]
            self._first = roster.open(members, self._listeners.pop())
            self._first.leased = True

    def _open(self, size: int, secret: str) -> Roster:
        if self._roster or not self._listeners or not 0 < size <= protocol.MOST_RANKS:
            raise protocol.WireError("a lease opens one group, and brings its listener")
        self.descriptors += 2 * size  # in a rebuild, each rank has two connections for a moment
        self._roster = Roster(self._loop, bytes.fromhex(secret), self._end_if_unused)
        return self._roster

    def _tell(self, message: protocol.Outgoing) -> None:
        with contextlib.suppress(OSError):  # an owner that has gone shows at the next read
            self._sock.sendall(protocol.encode(message), socket.MSG_NOSIGNAL)

    def _release(self) -> None:
        """The owner has let go, or died."""
        self._loop.unwatch(self._sock)
        for sock in (self._sock, *self._listeners):
            sock.close()
        first, self._first = self._first, None
        if self._roster and first:
            first.leased = False
            if not first.has_joined(0):
                self._roster.remove(first.members[0], "ended during init")
            if not first.in_use:
                self._roster.discard(first)
        self._end_if_unused()

    def _end_if_unused(self) -> None:
        entrance = self._entrance
        busy = (self._roster and self._roster.generations) or (entrance and entrance.in_use)
        if self._sock.fileno() < 0 and not busy:
            self._entrance = None
            if entrance:
                entrance.close("the process that opened this address has ended")
            self._on_end(self)


class Hub:
    def __init__(self, listener: socket.socket) -> None:
        self._loop, self._listener = EventLoop(), listener
        self._leases: set[Lease] = set()
        listener.setblocking(False)
        self._loop.watch(listener, self._accept)

    def run(self, first: socket.socket) -> None:
        """`first` is the lease of the process that started the hub."""
        self._grant(first)
        while self._leases:
            self._loop.turn(3600)

    def _accept(self) -> None:
        try:
            if sock := sockets.accept(self._listener):
                self._grant(sock)
        except OSError:  # out of descriptors, so later sessions are to start another hub
            self._loop.unwatch(self._listener)
            self._listener.close()

    def _grant(self, sock: socket.socket) -> None:
        sock.setblocking(False)
        self._leases.add(Lease(self._loop, sock, self._leases.discard))
        used = SPARE_DESCRIPTORS + sum(lease.descriptors for lease in self._leases)
        room = resource.getrlimit(resource.RLIMIT_NOFILE)[0] - used
        with contextlib.suppress(OSError):  # a peer that has gone shows at the first read
            sock.send(protocol.encode(protocol.Granted(t="granted", room=room)))


def hub_server(listener: int, first: int) -> None:
    with contextlib.suppress(OSError, ValueError):
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    Hub(socket.socket(fileno=listener)).run(socket.socket(fileno=first))
    os._exit(0)
