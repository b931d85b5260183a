"""Where a group's entrance is, how that is written, and how one is opened there."""

import contextlib
import os
import re
import socket
from collections.abc import Iterator
from typing import NamedTuple

from anycomm._control import interfaces, network
from anycomm._errors import CommError

_FORM = re.compile(r"(?:([0-9a-f]{32})@)?(?:\[([^\]\s@]+)\]|([^:/\s@]+)):([0-9]{1,5})")


class AddressError(CommError, ValueError):
    """An address is malformed, or can't be used as it is given."""


class Address(NamedTuple):
    host: str
    port: int
    secret: bytes
    """If it is empty, only this user's processes on this host can meet there."""
    invited: bool = False
    """The entrance was open before the address was given out."""

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def __repr__(self) -> str:
        return f"Address({self})"

    def with_secret(self) -> str:
        """An invitation's text."""
        return f"{self.secret.decode()}@{self}"


def parse(text: str, token: str | bytes | None) -> Address:
    """No error repeats its arguments, since a mistyped one may still hold the secret."""
    if token is not None and not isinstance(token, str | bytes):
        raise TypeError(f"token is a string; got a {type(token).__name__}")
    if token is not None and not token:
        raise AddressError("token is empty; give a long random one, or None")
    match = _FORM.fullmatch(text.strip())
    if not match or not 0 < int(match[4]) < 65536:
        raise AddressError(
            "address must be host:port, such as node1:29400, or an invitation, or the whole of "
            "an invitation's str()"
        )
    host, port = match[2] or match[3], int(match[4])
    if match[1] and token is not None:
        raise AddressError("an invitation has its own secret; leave token out")
    if match[1]:
        return Address(host, port, match[1].encode(), invited=True)
    address = Address(host, port, os.fsencode(token or os.environ.get("ANYCOMM_TOKEN", "")))
    if not (address.secret or network.is_loopback(host)):
        raise AddressError(
            f"other hosts may reach {address}, and members can run code on each other: give every "
            "process the same token= or ANYCOMM_TOKEN, or use an invitation; for one host, "
            f"127.0.0.1:{port} needs neither"
        )
    return address


def local_name(place: object) -> str:
    """The abstract socket of an entrance that has no secret. There the kernel vouches for users."""
    return f"anycomm-entrance-{network.digest(str(place))}"


@contextlib.contextmanager
def listening(host: str, port: int, secret: bytes) -> Iterator[list[socket.socket]]:
    """The listeners of an entrance, its port's first."""
    if network.is_loopback(host):
        listener = network.listen("127.0.0.1" if host == "localhost" else host, port)
    else:
        listener = interfaces.listen_at(host, port)
    with listener:
        if secret:
            yield [listener]
        else:
            with network.listen_locally(local_name(listener.getsockname()[:2])) as local:
                yield [listener, local]
