"""The hub's process: sockets, admission and timers. It imports only the standard library."""

import contextlib
import heapq
import itertools
import os
import resource
import selectors
import socket
import time
from collections.abc import Callable, Iterable
from functools import partial

from anycomm._control import protocol
from anycomm._control.hub import Hub

SPARE_CONNECTIONS = 256


class Connection:
    def __init__(self, sock: socket.socket, host: str) -> None:
        self.sock = sock
        self.host = host
        self.rank: int | None = None
        self.nonce = os.urandom(16).hex()
        self.decoder = protocol.Decoder(protocol.HANDSHAKE_LIMIT)
        self.unsent = bytearray()
        self.open = True


class Server:
    """Runs until rank 0 has let go of the lifeline and every rank has gone."""

    def __init__(self, lifeline: socket.socket, secret: bytes, size: int, patience: float) -> None:
        self._lifeline: socket.socket | None = lifeline
        self._secret, self._size, self._patience = secret, size, patience
        self._hub = Hub(size, self._send, self._later)
        self._selector = selectors.DefaultSelector()
        self._selector.register(lifeline, selectors.EVENT_READ, self._take_listener)
        self._listeners: list[socket.socket] = []
        self._unproven: dict[Connection, None] = {}
        self._ranks: dict[int, Connection] = {}
        self._admitted: set[int] = set()
        self._timers: list[tuple[float, int, Callable[[], None]]] = []
        self._order = itertools.count()

    def run(self) -> None:
        while self._lifeline or self._ranks:
            wait = max(self._timers[0][0] - time.monotonic(), 0) if self._timers else None
            for key, events in self._selector.select(wait):
                key.data(events)
            while self._timers and self._timers[0][0] <= time.monotonic():
                heapq.heappop(self._timers)[2]()

    def _later(self, seconds: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._timers, (time.monotonic() + seconds, next(self._order), action))

    def _take_listener(self, _: int) -> None:
        assert self._lifeline
        data, descriptors, _, _ = socket.recv_fds(self._lifeline, 1, 1)
        for descriptor in descriptors:
            listener = socket.socket(fileno=descriptor)
            listener.setblocking(False)
            self._listeners.append(listener)
            self._selector.register(listener, selectors.EVENT_READ, partial(self._accept, listener))
        if not data:
            self._selector.unregister(self._lifeline)
            self._lifeline = None
            if 0 not in self._admitted:
                self._hub.lost([0], "ended during init")

    def _accept(self, listener: socket.socket, _: int) -> None:
        try:
            sock, address = listener.accept()
            sock.setblocking(False)
            protocol.watch_link(sock, self._patience)
        except OSError:
            return
        if len(self._unproven) >= self._size + SPARE_CONNECTIONS:
            self._drop(next(iter(self._unproven)))
        connection = Connection(sock, address[0] if isinstance(address, tuple) else "")
        self._unproven[connection] = None
        self._selector.register(sock, selectors.EVENT_READ, partial(self._serve, connection))
        self._write(connection, protocol.encode({"t": "challenge", "nonce": connection.nonce}))

    def _serve(self, connection: Connection, events: int) -> None:
        if connection.open and events & selectors.EVENT_WRITE:
            self._flush(connection)
        if not connection.open or not events & selectors.EVENT_READ:
            return
        try:
            data = connection.sock.recv(1 << 16)
            if not data:
                raise ConnectionResetError
            for message in connection.decoder.feed(data):
                if connection.rank is None:
                    self._admit(connection, message)
                elif message["t"] == "bye":
                    self._drop(connection)
                    return
                else:
                    self._hub.receive(connection.rank, message)
        except BlockingIOError:
            pass
        except ConnectionError:
            self._drop(connection, "died, or left without closing")
        except OSError:
            for behind in [peer for peer in self._ranks.values() if peer.host == connection.host]:
                self._drop(behind, "can't be reached: a link is cut, or a host is down")
            self._drop(connection)
        except Exception as error:
            self._drop(connection, f"broke the control protocol ({error!r})")

    def _admit(self, connection: Connection, hello: protocol.Message) -> None:
        rank = hello.get("rank")
        if type(rank) is not int or not 0 <= rank < self._size or rank in self._admitted:
            raise protocol.WireError("no such rank is expected")
        if not protocol.proves(hello.get("proof"), self._secret, rank, connection.nonce):
            raise protocol.WireError("the proof is wrong")
        del self._unproven[connection]
        connection.rank, connection.decoder.limit = rank, protocol.RANK_LIMIT
        self._ranks[rank] = connection
        self._admitted.add(rank)
        answer = protocol.proof(self._secret, "hub", hello.get("nonce"))
        self._send([rank], {"t": "welcome", "proof": answer})
        self._hub.joined(rank)
        if len(self._admitted) == self._size:
            for unproven in list(self._unproven):
                self._drop(unproven)
            for listener in self._listeners:
                self._selector.unregister(listener)
                listener.close()

    def _drop(self, connection: Connection, reason: str | None = None) -> None:
        if not connection.open:
            return
        connection.open = False
        self._selector.unregister(connection.sock)
        connection.sock.close()
        self._unproven.pop(connection, None)
        if connection.rank is not None:
            del self._ranks[connection.rank]
            self._hub.left(connection.rank, reason)

    def _send(self, ranks: Iterable[int], message: protocol.Message) -> None:
        data = protocol.encode(message)
        for rank in ranks:
            if rank in self._ranks:
                self._write(self._ranks[rank], data)

    def _write(self, connection: Connection, data: bytes) -> None:
        waiting = bool(connection.unsent)
        connection.unsent += data
        if not waiting:
            self._flush(connection)

    def _flush(self, connection: Connection) -> None:
        try:
            del connection.unsent[: connection.sock.send(connection.unsent)]
        except BlockingIOError:
            pass
        except OSError:
            connection.unsent.clear()  # reading from it will say what happened
        key = self._selector.get_key(connection.sock)
        events = selectors.EVENT_READ | (selectors.EVENT_WRITE if connection.unsent else 0)
        if events != key.events:
            self._selector.modify(connection.sock, events, key.data)


def main(descriptor: int, size: int, patience: float) -> None:
    with contextlib.suppress(OSError, ValueError):
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    lifeline = socket.socket(fileno=descriptor)
    Server(lifeline, lifeline.recv(1 << 16)[1:], size, patience).run()
    os._exit(0)
