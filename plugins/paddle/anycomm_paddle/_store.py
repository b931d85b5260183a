"""The server at which the members of a new process group swap addresses.

Paddle builds groups only through its TCPStore, whose own server listens on every interface, admits
anyone, and waits for ever. This one speaks the same protocol to Paddle's client, on one address, to
the holders of a secret, and hangs up on a meeting that can't finish.
"""

import contextlib
import hmac
import os
import secrets
import socket
import struct
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

from anycomm_paddle import _sockets
from anycomm_paddle._library import core

_GET, _SET, _WAIT = 1, 3, 4  # phi::distributed::Command
_STOP_WAIT = struct.pack("i", 1)  # phi::distributed::ReplyType
_LONGEST = 1 << 20
_PATIENCE = 120.0  # seconds; the members start together, so this only ends a lost cause

EVERYTHING = "everything"
"""The key whose value is all the other values, joined."""

_connecting = threading.Lock()


class Address(NamedTuple):
    host: str
    port: int
    secret: str


@dataclass
class _Meeting:
    staying: int
    values: dict[bytes, bytes] = field(default_factory=dict)
    changed: threading.Condition = field(default_factory=threading.Condition)
    failed: bool = False

    def wait(self, key: bytes) -> bool:
        self.changed.wait_for(lambda: key in self.values or self.failed, _PATIENCE)
        return key in self.values


def _read(link: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        # Paddle's client writes a request in pieces, each waiting for the last one's ACK.
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
        piece = link.recv(size - len(data))
        if not piece:
            raise ConnectionError("the client left")
        data += piece
    return data


def _read_string(link: socket.socket) -> bytes:
    (size,) = struct.unpack("N", _read(link, struct.calcsize("N")))
    if size > _LONGEST:
        raise ConnectionError("this is not Paddle's client")
    return _read(link, size)


def _read_request(link: socket.socket) -> tuple[int, bytes, bytes]:
    (command,) = struct.unpack("i", _read(link, 4))
    key = _read_string(link).removeprefix(b"/")
    return command, key, _read_string(link) if command == _SET else b""


class _Server:
    def __init__(self, host: str) -> None:
        self._listener = socket.create_server((host, 0), backlog=socket.SOMAXCONN)
        self._listener.settimeout(None)
        self._meetings: dict[bytes, _Meeting] = {}
        self.address = Address(host, self._listener.getsockname()[1], secrets.token_hex(16))
        threading.Thread(target=self._accept, name="anycomm-paddle-store", daemon=True).start()

    def _accept(self) -> None:
        while True:
            try:
                link, _ = self._listener.accept()
                threading.Thread(target=self._admit, args=(link,), daemon=True).start()
            except (OSError, RuntimeError):  # out of descriptors or threads, perhaps not for long
                time.sleep(0.1)

    def _admit(self, link: socket.socket) -> None:
        with link, contextlib.suppress(OSError):
            link.settimeout(_PATIENCE)
            _, secret, greeting = _read_request(link)
            if not hmac.compare_digest(secret, self.address.secret.encode()):
                return
            name, size, gid = greeting.split()
            meeting = self._meetings.setdefault(name, _Meeting(int(size)))
            well = False
            try:
                well = self._serve(link, meeting, gid)
            finally:
                with meeting.changed:
                    meeting.failed |= not well
                    meeting.staying -= 1
                    if not meeting.staying:
                        del self._meetings[name]
                    meeting.changed.notify_all()

    def _serve(self, link: socket.socket, meeting: _Meeting, gid: bytes) -> bool:
        """Answer one member until it leaves. True if it got what it came for."""
        values = meeting.values
        while True:
            command, key, value = _read_request(link)
            # Paddle puts the group's id in its keys, and each process numbers its groups alone.
            key = key.replace(gid, b"")
            if key == b"leave":
                return value == b"well"
            with meeting.changed:
                if command == _SET:
                    values[key] = value
                    meeting.changed.notify_all()
                    continue
                if key == EVERYTHING.encode():
                    value = b"".join(values.values())
                else:
                    if command not in (_GET, _WAIT) or not meeting.wait(key):
                        return False
                    value = values[key]
            link.sendall(_STOP_WAIT if command == _WAIT else struct.pack("N", len(value)) + value)


@cache
def serve(host: str) -> Address:
    """This process's server on that IPv4 address. It lasts as long as Paddle's groups: for good."""
    if ":" in host:
        raise OSError(f"Paddle's process groups need an IPv4 address, and this rank's is {host}")
    return _Server(host).address


def _connect(address: Address, connections: list[_sockets.Descriptor]) -> Any:
    with _connecting, contextlib.ExitStack() as undo:
        # Paddle would retry a dead server for ever.
        socket.create_connection(address[:2], timeout=_PATIENCE).close()
        if "GLOG_v" not in os.environ and "GLOG_vmodule" not in os.environ:
            core.set_vlog_level({"tcp_utils": -1})  # it logs every connection
            undo.callback(core.set_vlog_level, {"tcp_utils": 0})
        before = _sockets.open_sockets()
        store = core.TCPStore(address.host, address.port, False, 0)
        connections += _sockets.leading_to(_sockets.open_sockets() - before, address[:2])
    return store


@contextlib.contextmanager
def meet(
    address: Address, name: str, size: int, gid: int, connections: list[_sockets.Descriptor]
) -> Iterator[Any]:
    """A Paddle store that the `size` members who give this `name` share during the block.

    Its connection is added to `connections`, so that another thread can end a wait in it.
    """
    store = _connect(address, connections)
    store.set(address.secret, f"{name} {size} {gid}")
    try:
        yield store
    except BaseException:
        with contextlib.suppress(Exception):
            store.set("leave", "badly")
        raise
    store.set("leave", "well")
