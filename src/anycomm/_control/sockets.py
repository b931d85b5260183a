"""Socket options and checks that the ranks and the hub share."""

import contextlib
import errno
import os
import socket
import struct
import sys


def is_own_user(sock: socket.socket) -> bool:
    """Whether a unix socket's peer runs as this user: abstract names have no permissions."""
    credentials = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return int.from_bytes(credentials[4:8], sys.byteorder) == os.geteuid()


def connect_locally(name: str) -> socket.socket:
    """Connect to an abstract socket, which must be this user's."""
    sock = socket.socket(socket.AF_UNIX)
    try:
        sock.settimeout(None)
        sock.connect(f"\0{name}")
        if not is_own_user(sock):
            raise PermissionError(f"another user holds the abstract socket {name}")
    except BaseException:
        sock.close()
        raise
    return sock


def connect(host: str | None, place: str | int, seconds: float) -> socket.socket:
    """To an abstract socket's name, or to a port of `host`."""
    if isinstance(place, str):
        return connect_locally(place)
    return socket.create_connection((host, place), seconds)


def accept(listener: socket.socket) -> socket.socket | None:
    """A non-blocking connection. None if the peer has gone already, or is another local user."""
    try:
        sock, _ = listener.accept()
    except OSError as error:
        if error.errno in (errno.EMFILE, errno.ENFILE):
            raise
        return None
    if sock.family == socket.AF_UNIX and not is_own_user(sock):
        sock.close()
        return None
    sock.setblocking(False)
    return sock


def reset(sock: socket.socket) -> None:
    """Close with a reset: a connection in TIME_WAIT would keep the user's port taken."""
    with sock, contextlib.suppress(OSError):
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


def configure(sock: socket.socket, link_timeout: float | None) -> None:
    """Have TCP send at once, and fail if the peer's host is silent for `link_timeout` seconds.

    The peer's kernel answers the probes, so a busy process is not taken for a cut link.
    """
    if sock.family == socket.AF_UNIX:
        return
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if link_timeout is not None:
        interval = max(1, int(link_timeout / 4))
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, interval)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, interval)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(link_timeout * 1000))


def link_timeout(timeout: float) -> float:
    """The seconds of silence that mean a cut link, for a communicator with this timeout."""
    return min(60.0, max(2.0, timeout / 2))
