"""Ends a Gloo group's waits, which Paddle gives no way to do, by shutting its connections."""

import contextlib
import ipaddress
import os
import socket
from collections.abc import Iterable, Iterator
from typing import NamedTuple


class Descriptor(NamedTuple):
    number: int
    inode: int


def open_sockets() -> set[Descriptor]:
    found = set()
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            target = os.readlink(f"/proc/self/fd/{name}")
            if target.startswith("socket:["):
                found.add(Descriptor(int(name), int(target[8:-1])))
    return found


def _each(descriptors: Iterable[Descriptor]) -> Iterator[tuple[Descriptor, socket.socket]]:
    """A duplicate of each socket whose descriptor number hasn't been reused since."""
    for descriptor in list(descriptors):
        try:
            number = os.dup(descriptor.number)
        except OSError:
            continue
        try:
            if os.fstat(number).st_ino == descriptor.inode:
                # Without the flag, Python's default timeout would make Gloo's socket non-blocking.
                sock = socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK, fileno=number)
                try:
                    yield descriptor, sock
                finally:
                    sock.detach()
        finally:
            os.close(number)


def _ends(sock: socket.socket) -> list[tuple[str, int]]:
    """The peer's address and the local one; empty unless it is an IP connection."""
    with contextlib.suppress(OSError):
        if sock.family in (socket.AF_INET, socket.AF_INET6):
            return [sock.getpeername()[:2], sock.getsockname()[:2]]
    return []


def _packed(host: str, port: int) -> bytes:
    """An address as a `sockaddr` holds it, from the port on."""
    address = ipaddress.ip_address(host)
    return port.to_bytes(2, "big") + bytes(4 if address.version == 6 else 0) + address.packed


def connected_to(candidates: Iterable[Descriptor], server: tuple[str, int]) -> list[Descriptor]:
    return [found for found, sock in _each(candidates) if _ends(sock)[:1] == [server]]


def with_endpoint_in(candidates: Iterable[Descriptor], addresses: bytes) -> list[Descriptor]:
    """The connections with an end among `addresses`, the raw `sockaddr`s that Gloo swapped."""
    return [
        found
        for found, sock in _each(candidates)
        if any(_packed(*end) in addresses for end in _ends(sock))
    ]


def shut_down(descriptors: Iterable[Descriptor]) -> None:
    for _, sock in _each(descriptors):
        with contextlib.suppress(OSError):
            sock.shutdown(socket.SHUT_RDWR)
