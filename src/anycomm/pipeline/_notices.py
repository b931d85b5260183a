"""Carries small records between stages over TCP, so that they need no kernel.

A stage listens only until its peers have connected, and admits those that know its secret.
"""

import hmac
import os
import select
import socket
import struct
from collections.abc import Collection, Iterable

from anycomm._control import network, sockets
from anycomm._runtime.bootstrap import GroupBootstrap
from anycomm._runtime.group import Group

_SECRET_BYTES = 16
_GREETING = struct.Struct(f"!{_SECRET_BYTES}sI")  # the listener's secret, and the caller's rank
_LENGTH = struct.Struct("!I")  # of the record that follows
_MOST_STRANGERS = 64


class Readable:
    """A handle that is done when one of the sockets can be read. `ready` then has those."""

    def __init__(self, socks: Iterable[socket.socket]) -> None:
        self._socks = {sock.fileno(): sock for sock in socks}
        self._poll = select.poll()
        for descriptor in self._socks:
            self._poll.register(descriptor, select.POLLIN)
        self.ready: list[socket.socket] = []

    def done(self) -> bool:
        return self.wait(0)

    def wait(self, seconds: float) -> bool:
        self.ready = [self._socks[descriptor] for descriptor, _ in self._poll.poll(seconds * 1000)]
        return bool(self.ready)


class Notices:
    """A connection to each peer, on which records arrive in the order sent."""

    def __init__(self) -> None:
        self._socks: dict[int, socket.socket] = {}
        self._partial: dict[int, bytes] = {}

    def connect(self, group: Group, peers: Collection[int]) -> None:
        """Collective. Each stage calls its lower peers first: their listeners queue the calls."""
        bootstrap, secret = GroupBootstrap(group), os.urandom(_SECRET_BYTES)
        with group.begin("init"), network.listen(bootstrap.address, 0) as listener:
            records = group.gather(
                f"{secret.hex()} {bootstrap.address} {listener.getsockname()[1]}"
            )
            for peer in peers:
                if peer < group.rank:
                    self._call(group, peer, *records[peer].split())
            self._admit(group, listener, secret, {peer for peer in peers if peer > group.rank})
            for sock in self._socks.values():
                sock.settimeout(None)
                sockets.configure(sock, None)

    def _call(self, group: Group, peer: int, secret: str, host: str, port: str) -> None:
        try:
            sock = socket.create_connection((host, int(port)), sockets.link_timeout(group.timeout))
        except OSError as error:
            raise ConnectionError(
                f"can't reach the stage of rank {group.members[peer]} at {host} port {port} "
                f"({error}); set ANYCOMM_IFNAME to an interface on which the ranks reach each other"
            ) from None
        self._socks[peer] = sock
        sock.sendall(_GREETING.pack(bytes.fromhex(secret), group.rank))

    def _admit(self, group: Group, listener: socket.socket, secret: bytes, due: set[int]) -> None:
        listener.setblocking(False)
        callers: dict[socket.socket, bytes] = {}
        try:
            while due:
                group.procedure.wait_for(readable := Readable([*callers, listener]))
                for sock in [sock for sock in readable.ready if sock is not listener]:
                    piece = _read(sock, _GREETING.size - len(callers[sock]))
                    callers[sock] += piece
                    if piece and len(callers[sock]) < _GREETING.size:
                        continue
                    shown, peer = _GREETING.unpack(callers.pop(sock).ljust(_GREETING.size))
                    if hmac.compare_digest(shown, secret) and peer in due:
                        due.remove(peer)
                        self._socks[peer] = sock
                    else:
                        sock.close()
                if listener in readable.ready and (caller := sockets.accept(listener)):
                    callers[caller] = b""
                    if len(callers) > len(due) + _MOST_STRANGERS:
                        oldest = next(iter(callers))
                        del callers[oldest]
                        oldest.close()
        finally:
            for sock in callers:
                sock.close()

    def send(self, peer: int, record: bytes) -> None:
        """It doesn't block, since only a few records are ever unread."""
        self._socks[peer].sendall(_LENGTH.pack(len(record)) + record, socket.MSG_NOSIGNAL)

    def readable(self, peers: Iterable[int]) -> Readable:
        return Readable(self._socks[peer] for peer in peers)

    def receive(self, peer: int, readable: Readable) -> list[bytes]:
        """The peer's records that have arrived."""
        sock = self._socks[peer]
        if sock not in readable.ready:
            return []
        piece = _read(sock, 1 << 16)
        if not piece:
            raise ConnectionError("a peer's stage closed its connection")
        data, records = self._partial.get(peer, b"") + piece, []
        while len(data) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(data)[0]
            if len(data) < end:
                break
            records.append(data[_LENGTH.size : end])
            data = data[end:]
        self._partial[peer] = data
        return records

    def close(self) -> None:
        for sock in self._socks.values():
            sock.close()


def _read(sock: socket.socket, most: int) -> bytes:
    """Nothing, if the connection has ended in any way."""
    try:
        return sock.recv(most)
    except OSError:
        return b""
