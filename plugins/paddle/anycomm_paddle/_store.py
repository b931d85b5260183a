"""The key-value server through which the members of a new process group exchange addresses.

Paddle builds groups only through its TCPStore, whose own server listens on every interface, admits
anyone, and waits for ever. This server speaks the same protocol to Paddle's client, but listens on
one address, requires a secret, and disconnects the members of a group that can't be completed.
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
_MAX_STRING_BYTES = 1 << 20
_TIMEOUT = 120.0  # seconds; members start together, so only a failed start waits this long

ALL_VALUES = "everything"
"""The key whose value is all the other values, joined."""

_connecting = threading.Lock()


class Address(NamedTuple):
    host: str
    port: int
    secret: str


@dataclass
class _GroupState:
    remaining: int
    values: dict[bytes, bytes] = field(default_factory=dict)
    changed: threading.Condition = field(default_factory=threading.Condition)
    failed: bool = False

    def wait(self, key: bytes) -> bool:
        self.changed.wait_for(lambda: key in self.values or self.failed, _TIMEOUT)
        return key in self.values


def _read(sock: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        # Paddle's client writes a request in pieces, each waiting for the last one's ACK.
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
        piece = sock.recv(size - len(data))
        if not piece:
            raise ConnectionError("the client left")
        data += piece
    return data


def _read_string(sock: socket.socket) -> bytes:
    (size,) = struct.unpack("N", _read(sock, struct.calcsize("N")))
    if size > _MAX_STRING_BYTES:
        raise ConnectionError("this is not Paddle's client")
    return _read(sock, size)


def _read_request(sock: socket.socket) -> tuple[int, bytes, bytes]:
    (command,) = struct.unpack("i", _read(sock, 4))
    key = _read_string(sock).removeprefix(b"/")
    return command, key, _read_string(sock) if command == _SET else b""


class _Server:
    def __init__(self, host: str) -> None:
        self._listener = socket.create_server((host, 0), backlog=65535)  # the kernel lowers it
        self._listener.settimeout(None)
        self._states: dict[bytes, _GroupState] = {}
        self.address = Address(host, self._listener.getsockname()[1], secrets.token_hex(16))
        threading.Thread(target=self._accept, name="anycomm-paddle-store", daemon=True).start()

    def _accept(self) -> None:
        while True:
            try:
                sock, _ = self._listener.accept()
                threading.Thread(target=self._handle_client, args=(sock,), daemon=True).start()
            except (OSError, RuntimeError):  # out of descriptors or threads, perhaps not for long
                time.sleep(0.1)

    def _handle_client(self, sock: socket.socket) -> None:
        with sock, contextlib.suppress(OSError):
            sock.settimeout(_TIMEOUT)
            _, secret, greeting = _read_request(sock)
            if not hmac.compare_digest(secret, self.address.secret.encode()):
                return
            name, size, gid = greeting.split()
            state = self._states.setdefault(name, _GroupState(int(size)))
            succeeded = False
            try:
                succeeded = self._serve(sock, state, gid)
            finally:
                with state.changed:
                    state.failed |= not succeeded
                    state.remaining -= 1
                    if not state.remaining:
                        del self._states[name]
                    state.changed.notify_all()

    def _serve(self, sock: socket.socket, state: _GroupState, gid: bytes) -> bool:
        """Answer one member's requests until it leaves. True if it left without an error."""
        values = state.values
        while True:
            command, key, value = _read_request(sock)
            # Paddle puts the group's id in its keys, and each process numbers its groups alone.
            key = key.replace(gid, b"")
            if key == b"leave":
                return value == b"well"
            with state.changed:
                if command == _SET:
                    values[key] = value
                    state.changed.notify_all()
                    continue
                if key == ALL_VALUES.encode():
                    value = b"".join(values.values())
                else:
                    if command not in (_GET, _WAIT) or not state.wait(key):
                        return False
                    value = values[key]
            sock.sendall(_STOP_WAIT if command == _WAIT else struct.pack("N", len(value)) + value)


@cache
def serve(host: str) -> Address:
    """This process's server on that IPv4 address. Like Paddle's groups, it is never freed."""
    if ":" in host:
        raise OSError(f"Paddle's process groups need an IPv4 address, and this rank's is {host}")
    return _Server(host).address


def _connect(address: Address, connections: list[_sockets.Descriptor]) -> Any:
    with _connecting, contextlib.ExitStack() as undo:
        # Paddle would retry a dead server for ever.
        socket.create_connection(address[:2], timeout=_TIMEOUT).close()
        if "GLOG_v" not in os.environ and "GLOG_vmodule" not in os.environ:
            core.set_vlog_level({"tcp_utils": -1})  # it logs every connection
            undo.callback(core.set_vlog_level, {"tcp_utils": 0})
        before = _sockets.open_sockets()
        store = core.TCPStore(address.host, address.port, False, 0)
        connections += _sockets.connected_to(_sockets.open_sockets() - before, address[:2])
    return store


@contextlib.contextmanager
def group_store(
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
