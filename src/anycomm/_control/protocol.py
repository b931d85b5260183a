"""The control connection's framing and proofs: bounded JSON objects, and nothing is unpickled."""

import hmac
import json
import socket
from collections.abc import Iterator
from typing import Any

Message = dict[str, Any]

HANDSHAKE_LIMIT = 512
RANK_LIMIT = 4 << 20
HUB_LIMIT = 256 << 20

_encode = json.JSONEncoder(separators=(",", ":")).encode


class WireError(Exception):
    """The peer sent something that is not a message."""


def encode(message: Message) -> bytes:
    body = _encode(message).encode()
    return len(body).to_bytes(4, "big") + body


class Decoder:
    """Turns a stream of bytes into messages of at most `limit` bytes."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._data = bytearray()

    def feed(self, data: bytes) -> Iterator[Message]:
        self._data += data
        while len(self._data) >= 4:
            length = int.from_bytes(self._data[:4], "big")
            if length > self.limit:
                raise WireError(f"a message of {length} bytes is over the limit of {self.limit}")
            if len(self._data) < 4 + length:
                return
            body = self._data[4 : 4 + length]
            del self._data[: 4 + length]
            try:
                message = json.loads(body.decode())
            except (ValueError, RecursionError) as error:
                raise WireError(f"a message is not JSON: {error}") from None
            if not isinstance(message, dict) or not isinstance(message.get("t"), str):
                raise WireError("a message has no type")
            yield message


def proof(secret: bytes, speaker: object, nonce: object) -> str:
    """Shows that `speaker`, a rank or the hub, has the secret, to the side that chose `nonce`."""
    return hmac.new(secret, ascii((speaker, nonce)).encode(), "sha256").hexdigest()


def proves(offered: object, secret: bytes, speaker: object, nonce: object) -> bool:
    expected = proof(secret, speaker, nonce)
    return isinstance(offered, str) and offered.isascii() and hmac.compare_digest(offered, expected)


def watch_link(sock: socket.socket, patience: float) -> None:
    """Have the kernel notice a cut link. Its peer's kernel answers, however busy the process is."""
    if sock.family == socket.AF_UNIX:
        return
    interval = max(1, int(patience / 4))
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, interval)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, interval)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(patience * 1000))


def link_patience(timeout: float) -> float:
    return min(max(timeout / 2, 2.0), 60.0)
