"""Which host this is, and the addresses at which others can reach it."""

import hashlib
import ipaddress
import os
import re
import socket
import sys
from collections.abc import Iterable

from anycomm._control.sockets import is_own_user as is_own_user
from anycomm._errors import CommError

Address = ipaddress.IPv4Interface | ipaddress.IPv6Interface

_IFF_UP = 1
# The kernel lowers it to its own limit. SOMAXCONN is the build machine's, and 128 under conda.
BACKLOG = 65535


def host_key() -> str:
    """Equal for processes that can share memory, abstract unix sockets and process ids."""
    parts = [socket.gethostname(), str(os.geteuid())]
    try:
        with open("/proc/sys/kernel/random/boot_id") as file:
            parts.append(file.read().strip())
        parts += [os.readlink(f"/proc/self/ns/{kind}") for kind in ("net", "pid")]
    except OSError:
        pass  # some sandboxes hide these, and then from all their processes alike
    return "/".join(parts)


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:32]


def host_label(key: str) -> str:
    """A host's key in a bounded form, in JSON too. It still begins with the name."""
    name = re.sub(r"[^\w.-]", "?", key.partition("/")[0][:64], flags=re.ASCII)
    return f"{name}/{digest(key)}"


def is_loopback(host: str) -> bool:
    """Decided without a lookup: other names may resolve differently on other hosts."""
    return host in ("localhost", "::1") or (host.startswith("127.") and host[-1].isdigit())


def plain(address: str) -> str:
    """An IPv4 address without the prefix that a dual-stack socket gives it."""
    return address.removeprefix("::ffff:") if "." in address else address


def interfaces() -> list[tuple[str, Address]]:
    """Each usable address of each interface that is up, IPv4 first."""
    import ctypes

    class Entry(ctypes.Structure):  # the head of struct ifaddrs
        _fields_ = (
            ("next", ctypes.c_void_p),
            ("name", ctypes.c_char_p),
            ("flags", ctypes.c_uint),
            ("address", ctypes.c_void_p),
            ("netmask", ctypes.c_void_p),
        )

    libc = ctypes.CDLL(None, use_errno=True)
    head = ctypes.c_void_p()
    if libc.getifaddrs(ctypes.byref(head)):
        raise CommError(f"can't list the network interfaces: {os.strerror(ctypes.get_errno())}")
    layouts = {int(socket.AF_INET): (4, 4), int(socket.AF_INET6): (8, 16)}
    found = []
    pointer = head.value
    while pointer:
        entry = Entry.from_address(pointer)
        pointer = entry.next
        if not (entry.address and entry.netmask and entry.flags & _IFF_UP):
            continue
        if layout := layouts.get(int.from_bytes(ctypes.string_at(entry.address, 2), sys.byteorder)):
            offset, length = layout
            packed = ctypes.string_at(entry.address + offset, length)
            prefix = int.from_bytes(ctypes.string_at(entry.netmask + offset, length)).bit_count()
            address = ipaddress.ip_interface((packed, prefix))
            if not (address.version == 6 and address.is_link_local):
                found.append((os.fsdecode(entry.name), address))
    libc.freeifaddrs(head)
    return sorted(found, key=lambda item: item[1].version)


def interface_of(address: str) -> str:
    """The name of the interface that has this address."""
    if is_loopback(address):
        return "lo"
    for name, own in interfaces():
        if str(own.ip) == plain(address):
            return name
    raise CommError(f"no interface has the address {address}; {_choices()}")


def own_addresses() -> list[str]:
    """Those that other hosts might reach: ANYCOMM_IFNAME's if it is set, else all but loopback."""
    wanted = os.environ.get("ANYCOMM_IFNAME")
    if not wanted:
        return [str(own.ip) for _, own in interfaces() if not own.ip.is_loopback]
    found = [str(own.ip) for name, own in interfaces() if name == wanted]
    if not found:
        raise CommError(f"ANYCOMM_IFNAME is {wanted!r}, which is not up or absent; {_choices()}")
    return found


def neighbours(addresses: Iterable[str]) -> list[str]:
    """Those of another host's addresses that lie on a subnet which this host is attached to."""
    own = [address for _, address in interfaces() if not address.ip.is_loopback]
    return [
        str(address)
        for address in map(ipaddress.ip_address, addresses)
        if any(address in mine.network for mine in own)
        and all(address != mine.ip for mine in own)  # a bridge with one address on every host
    ]


def outward_address(sock: socket.socket) -> str:
    """The IP address at which other hosts reach this rank, given its socket to the hub."""
    if os.environ.get("ANYCOMM_IFNAME"):
        return own_addresses()[0]
    return "127.0.0.1" if sock.family == socket.AF_UNIX else plain(sock.getsockname()[0])


def listen(host: str | None, port: int) -> socket.socket:
    """A TCP listener on one of this host's IP addresses, or on all of them."""
    if host is None and socket.has_dualstack_ipv6():
        return socket.create_server(
            ("", port), family=socket.AF_INET6, backlog=BACKLOG, dualstack_ipv6=True
        )
    family = socket.AF_INET6 if host and ":" in host else socket.AF_INET
    return socket.create_server((host or "", port), family=family, backlog=BACKLOG)


def listen_at(host: str, port: int) -> socket.socket:
    """A listener at the address that other hosts know this one by."""
    # A name may resolve to loopback here and not elsewhere, so only a number narrows the listener.
    own = [str(address.ip) for _, address in interfaces() if not address.ip.is_loopback]
    return listen(host if host in own else None, port)


def listen_for_session(routed: list[str] | None) -> tuple[socket.socket, str | int, str | None]:
    """A listener, its place, and the address at which the ranks of this host are to reach it.

    `routed` are this host's addresses at which ranks came over a network, one from another host
    first. It is None if the ranks can use a unix socket.
    """
    if routed is None:
        name = f"anycomm-session-{os.urandom(16).hex()}"
        return listen_locally(name), name, None
    # A rank's address on this connection is the one it gives to backends. So ranks on this host
    # connect to the address that other hosts used, not to loopback.
    host = routed[0] if routed else "127.0.0.1"
    listener = listen(host if set(routed) <= {host} else None, 0)
    return listener, listener.getsockname()[1], host


def listen_locally(name: str) -> socket.socket:
    """A listener in the abstract namespace, which leaves no file behind."""
    return socket.create_server(f"\0{name}", family=socket.AF_UNIX, backlog=BACKLOG)


def _choices() -> str:
    listed = ", ".join(f"{name} ({own.ip})" for name, own in interfaces())
    return f"set ANYCOMM_IFNAME on {socket.gethostname()} to one of {listed or 'its interfaces'}"
