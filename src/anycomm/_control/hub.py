"""The hub's process, which hosts a session for each open `init` and `adopt` of a job.

Being a process, it outlives rank 0 and never waits for a rank's GIL. It has one thread, and
imports only the standard library.

A session's rank 0 takes a lease: a connection to the hub's abstract socket, which admits only the
hub's own user. Over it go the session's secret and listener. The hub ends when it has no lease
and no session left.
"""

import contextlib
import os
import resource
import socket
from collections.abc import Callable, Iterable

from anycomm._control import handshake, protocol, sockets
from anycomm._control.event_loop import Action, EventLoop
from anycomm._control.server import RankServer
from anycomm._control.session import Session

SPARE_DESCRIPTORS = 64


class Lease:
    """One lease and the session that it opens, which goes on until its last rank has left."""

    def __init__(self, loop: EventLoop, sock: socket.socket, on_end: Callable[["Lease"], None]):
        self._loop, self._sock, self._on_end = loop, sock, on_end
        self._decoder = protocol.Decoder(protocol.RANK_LIMIT)
        self._listeners: list[socket.socket] = []  # received, and not yet the server's
        self._server: RankServer | None = None
        self._session: Session
        self.size = 0
        loop.watch(sock, self._read)

    def _read(self) -> None:
        try:
            data, descriptors, _, _ = socket.recv_fds(self._sock, 1 << 16, 1)
            self._listeners += [socket.socket(fileno=descriptor) for descriptor in descriptors]
            for message in self._decoder.feed(data):
                self._open(protocol.parse(message, protocol.OpenSession))
        except BlockingIOError:
            return
        except (OSError, ValueError, protocol.WireError):
            data = b""
        if not data:
            self._release()
            if self._server and 0 not in self._server.taken:
                self._session.lost([0], "ended during init")
            self._end_if_unused()

    def _open(self, request: protocol.OpenSession) -> None:
        if self._server or len(self._listeners) != 1 or request["size"] < 1:
            raise protocol.WireError("a lease opens one session, with one listener")
        self.size, secret = request["size"], bytes.fromhex(request["secret"])
        credentials = handshake.Credentials(handshake.HUB_TAG, self.size, secret)
        self._session = Session(self.size, self._send, self._later)
        self._server = RankServer(self._loop, credentials, self, request["link_timeout"])
        self._server.listen(self._listeners.pop())

    def _release(self) -> None:
        """Close the lease's own sockets."""
        if self._sock.fileno() >= 0:
            self._loop.unwatch(self._sock)
        for sock in (self._sock, *self._listeners):
            sock.close()

    def _end_if_unused(self) -> None:
        if self._sock.fileno() < 0 and not (self._server and self._server.connected):
            self._end()

    def _end(self) -> None:
        self._release()
        if self._server:
            self._server.close()
        self._on_end(self)

    # What the Session calls

    def _send(self, ranks: Iterable[int], message: protocol.Outgoing) -> None:
        assert self._server
        self._server.send(ranks, message)

    def _later(self, seconds: float, action: Action) -> None:
        def run() -> None:
            try:
                action()
            except Exception:  # its ranks lose the hub, and the other sessions go on
                self._end()

        self._loop.later(seconds, run)

    # What the RankServer reports

    def joined(self, rank: int) -> None:
        self._session.joined(rank)

    def receive(self, rank: int, message: protocol.Message) -> None:
        self._session.receive(rank, message)

    def left(self, rank: int, reason: str | None) -> None:
        self._session.left(rank, reason)
        self._end_if_unused()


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
        used = SPARE_DESCRIPTORS + sum(lease.size + 2 for lease in self._leases)
        room = resource.getrlimit(resource.RLIMIT_NOFILE)[0] - used
        with contextlib.suppress(OSError):  # a peer that has gone shows at the first read
            sock.send(protocol.encode(protocol.Granted(t="granted", room=room)))


def hub_server(listener: int, first: int) -> None:
    with contextlib.suppress(OSError, ValueError):
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    Hub(socket.socket(fileno=listener)).run(socket.socket(fileno=first))
    os._exit(0)
