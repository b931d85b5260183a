"""The listening end of the protocol, for both the rendezvous and the hub: it admits ranks."""

import contextlib
import socket
from collections import deque
from collections.abc import Iterable
from functools import partial
from typing import Protocol

from anycomm._control import handshake, protocol, sockets
from anycomm._control.event_loop import EventLoop
from anycomm._control.handshake import Credentials
from anycomm._control.network import plain
from anycomm._control.protocol import Hello, Message, Outgoing, Welcome

SPARE_CONNECTIONS = 64
"""How many more unproven connections are kept than there are ranks. The oldest makes room."""


class Handler(Protocol):
    """Hears only of ranks that have proved the secret."""

    def joined(self, rank: int) -> None: ...

    def receive(self, rank: int, message: Message) -> None:
        """If this raises, the rank is dropped for breaking the protocol."""

    def left(self, rank: int, reason: str | None) -> None:
        """`reason` completes "rank 3 ...". It is None if the rank said goodbye."""


class Connection:
    def __init__(self, sock: socket.socket, challenge: protocol.Challenge) -> None:
        self.sock, self.challenge = sock, challenge
        self.peer_address = ""  # empty for a unix socket
        self.rank: int | None = None  # set, with `host`, once it is admitted
        self.host = ""
        self.decoder = protocol.Decoder(protocol.HANDSHAKE_LIMIT)
        self.unsent: deque[memoryview] = deque()  # of frames that many connections may share

    @property
    def open(self) -> bool:
        return self.sock.fileno() >= 0

    @property
    def own_address(self) -> str:
        """This host's address at which the peer arrived; empty for a unix socket."""
        return "" if self.sock.family == socket.AF_UNIX else plain(self.sock.getsockname()[0])


class RankServer:
    """Admits each rank once, and stops listening when it has all. For the loop's thread only."""

    def __init__(
        self,
        loop: EventLoop,
        credentials: Credentials,
        handler: Handler,
        link_timeout: float | None = None,
        host: str = "",
    ) -> None:
        self._loop, self._credentials, self._handler = loop, credentials, handler
        self._link_timeout, self._host = link_timeout, host
        self._listeners: list[socket.socket] = []
        self._unproven: dict[Connection, None] = {}  # oldest first
        self._expected = credentials.size  # how many may come at once
        self.connected: dict[int, Connection] = {}
        self.taken: set[int] = set()
        """The ranks that can't join any more, whether or not they are still connected."""
        self.last_refusal = ""
        self.accept_error: OSError | None = None
        """Why it had to stop listening early, such as a lack of descriptors."""

    @property
    def complete(self) -> bool:
        return len(self.taken) == self._credentials.size

    def listen(self, listener: socket.socket) -> None:
        """The server now owns the listener."""
        listener.setblocking(False)
        self._listeners.append(listener)
        self._loop.watch(listener, partial(self._accept, listener))

    def send(self, ranks: Iterable[int], message: Outgoing) -> None:
        """Never blocks. Ranks that are not connected are skipped."""
        data = protocol.encode(message, compress=True)
        for rank in ranks:
            if rank in self.connected:
                self._write(self.connected[rank], data)

    def dismiss(self, rank: int, message: Outgoing) -> None:
        """Send a last message, and disconnect the rank as if it had said goodbye."""
        if rank in self.connected:
            self.send([rank], message)
            self._drop(self.connected[rank])

    def close(self) -> None:
        """Close every socket, without telling the handler."""
        self.stop_listening()
        while self.connected:
            _, connection = self.connected.popitem()
            self._loop.unwatch(connection.sock)
            connection.sock.close()

    def stop_listening(self) -> None:
        while self._listeners:
            with self._listeners.pop() as listener:
                self._loop.unwatch(listener)
        for connection in list(self._unproven):
            self._drop(connection)

    def _accept(self, listener: socket.socket) -> None:
        """Take all that are waiting, since a job may have more ranks than the backlog holds."""
        try:
            for _ in range(self._expected):
                if (sock := sockets.accept(listener)) is None:
                    return
                self._challenge(sock)
        except OSError as error:
            self.accept_error = error
            self.stop_listening()

    def _challenge(self, sock: socket.socket) -> None:
        if len(self._unproven) >= self._expected + SPARE_CONNECTIONS:
            self._drop(next(iter(self._unproven)))
        connection = Connection(sock, handshake.challenge(self._credentials))
        with contextlib.suppress(OSError):  # a peer that has gone shows at the first read
            sockets.configure(sock, self._link_timeout)
            if sock.family != socket.AF_UNIX:
                connection.peer_address = sock.getpeername()[0]
        self._unproven[connection] = None
        self._loop.watch(sock, partial(self._serve, connection))
        self._write(connection, protocol.encode(connection.challenge))

    def _serve(self, connection: Connection) -> None:
        if connection.unsent:
            self._flush(connection)
        try:
            data = connection.sock.recv(1 << 16)
            if not data:
                raise ConnectionResetError
            for message in connection.decoder.feed(data):
                if connection.rank is None:
                    self._admit(connection, protocol.parse(message, Hello))
                elif message["t"] == "bye":
                    self._drop(connection)
                else:
                    self._handler.receive(connection.rank, message)
                if not connection.open:
                    return
        except BlockingIOError:
            pass
        except ConnectionError:
            self._drop(connection, "died, or left without closing")
        except OSError:
            # The other ranks of that host would each time out later; name them all at once.
            for peer in list(self.connected.values()):
                if peer.peer_address == connection.peer_address:
                    self._drop(peer, "can't be reached: a link is cut, or a host is down")
            self._drop(connection)
        except Exception as error:
            self._drop(connection, f"broke the control protocol ({error!r})")

    def _welcome(self, connection: Connection, hello: Hello) -> tuple[int, Welcome]:
        """The number by which the handler will know the peer. Raises RefusedError."""
        welcome = handshake.welcome(self._credentials, connection.challenge, hello, self.taken)
        self.taken.add(hello["rank"])
        return hello["rank"], welcome

    def _admit(self, connection: Connection, hello: Hello) -> None:
        try:
            rank, welcome = self._welcome(connection, hello)
        except handshake.RefusedError as error:
            self.last_refusal = str(error)
            refusal = protocol.Refused(t="refused", reason=self.last_refusal)
            self._write(connection, protocol.encode(refusal))
            self._drop(connection, gently=True)
            return
        del self._unproven[connection]
        connection.rank, connection.host = rank, hello["host"]
        connection.decoder.limit = protocol.RANK_LIMIT
        self.connected[rank] = connection
        if self.complete:  # before the reply, so that no port is open when any init returns
            self.stop_listening()
        self.send([rank], {**welcome, "host": self._host})
        self._handler.joined(rank)

    def _drop(
        self, connection: Connection, reason: str | None = None, gently: bool = False
    ) -> None:
        """An unproven peer is reset, unless `gently`, which lets it read what it was sent."""
        if not connection.open:
            return
        self._loop.unwatch(connection.sock)
        if connection.rank is None and not gently:
            sockets.reset(connection.sock)
        connection.sock.close()
        self._unproven.pop(connection, None)
        if connection.rank is not None:
            del self.connected[connection.rank]
            self._handler.left(connection.rank, reason)

    def _write(self, connection: Connection, data: bytes) -> None:
        connection.unsent.append(memoryview(data))
        if len(connection.unsent) == 1:
            self._flush(connection)

    def _flush(self, connection: Connection) -> None:
        unsent = connection.unsent
        try:
            while unsent:
                unsent[0] = unsent[0][connection.sock.send(unsent[0], socket.MSG_NOSIGNAL) :]
                if not unsent[0]:
                    unsent.popleft()
        except BlockingIOError:
            pass
        except OSError:
            unsent.clear()  # the next read says what happened
        self._loop.watch_writes(connection.sock, bool(unsent))
