"""`invite`, and the Invitation that it gives."""

import contextlib
import operator
import os
import secrets
import socket
from typing import Any, Self, SupportsIndex

from anycomm._control import address as addresses
from anycomm._control import protocol
from anycomm._control.address import Address, AddressError
from anycomm._control.hub_lease import HubLease
from anycomm._runtime.monitor import current_hub_id, reap_hubs

_CLOSE_SECONDS = 5.0


class Invitation:
    """Whoever has it, or its `str()`, can `connect` to one group. Its `repr` has no secret."""

    __module__ = "anycomm"

    def __init__(self, address: Address, size: int, lease: HubLease | None = None) -> None:
        self._address, self._size, self._lease = address, size, lease
        self._owner = os.getpid()

    def __str__(self) -> str:
        return self._address.with_secret()

    def __repr__(self) -> str:
        return f"<Invitation for {self._size} ranks at {self._address}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Invitation, (self._address, self._size)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        """Admit nobody else. A group that has formed goes on. On a copy, it does nothing."""
        lease, self._lease = self._lease, None
        if lease is None or self._owner != os.getpid():
            return
        with contextlib.closing(lease), contextlib.suppress(OSError):
            hub = lease.conversation()
            hub.send(protocol.Bye(t="bye"))
            while hub.receive(_CLOSE_SECONDS):  # it hangs up once the port is closed
                pass
        reap_hubs(0.05)


def invite(size: SupportsIndex, *, host: str | None = None) -> Invitation:
    """An invitation to a group of `size` ranks, on a free port and with a new secret.

    `host` is this host's name or address, as the other hosts know it. Without it, the invitation
    reaches this host only. It stands until its `with` block ends, or else until this process and
    the group both have. This process need not be a member.
    """
    size, secret = group_size(size), secrets.token_hex(16).encode()
    host = "127.0.0.1" if host is None else _own_host(host)
    with addresses.listening(host, 0, secret) as listeners:
        lease = HubLease(current_hub_id(), size, 600.0)
        lease.open_entrance(listeners, secret, "invitation")
        address = Address(host, listeners[0].getsockname()[1], secret, invited=True)
    return Invitation(address, size, lease)


def group_size(size: SupportsIndex, name: str = "size") -> int:
    if isinstance(size, bool) or not hasattr(size, "__index__"):
        raise TypeError(f"{name} is a number of ranks; got {size!r}")
    if not 0 < (number := operator.index(size)) <= protocol.MOST_RANKS:
        raise ValueError(f"{name} must be from 1 to {protocol.MOST_RANKS}; got {number}")
    return number


def _own_host(host: str) -> str:
    if not isinstance(host, str):
        raise TypeError(f"host is a name or an IP address; got {host!r}")
    host = host.strip().strip("[]")
    if host in ("", "0.0.0.0", "::"):  # nobody can dial those
        return socket.gethostname()
    try:
        with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
            probe.bind((host, 0))
    except (OSError, TypeError) as error:
        raise AddressError(
            f"host must be a name or an address of this host, with no port; got {host!r} ({error})"
        ) from None
    return host
