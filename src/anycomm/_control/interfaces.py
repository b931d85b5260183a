"""This host's network interfaces, and the addresses at which others can reach it."""

import ipaddress
import os
import socket
import sys
from collections.abc import Iterable

from anycomm._control.network import is_loopback, listen, plain
from anycomm._errors import CommError

Address = ipaddress.IPv4Interface | ipaddress.IPv6Interface

_IFF_UP = 1


def listed() -> list[tuple[str, Address]]:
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
    for name, own in listed():
        if str(own.ip) == plain(address):
            return name
    raise CommError(f"no interface has the address {address}; {_choices()}")


def own_addresses() -> list[str]:
    """Those that other hosts might reach: ANYCOMM_IFNAME's if it is set, else all but loopback."""
    wanted = os.environ.get("ANYCOMM_IFNAME")
    if not wanted:
        return [str(own.ip) for _, own in listed() if not own.ip.is_loopback]
    found = [str(own.ip) for name, own in listed() if name == wanted]
    if not found:
        raise CommError(f"ANYCOMM_IFNAME is {wanted!r}, which is not up or absent; {_choices()}")
    return found


def neighbours(addresses: Iterable[str]) -> list[str]:
    """Those of another host's addresses that lie on a subnet which this host is attached to."""
    own = [address for _, address in listed() if not address.ip.is_loopback]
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


def listen_at(host: str, port: int) -> socket.socket:
    """A listener at the address that other hosts know this one by."""
    # A name may resolve to loopback here and not elsewhere, so only a number narrows the listener.
    own = [str(address.ip) for _, address in listed() if not address.ip.is_loopback]
    return listen(host if host in own else None, port)


def _choices() -> str:
    known = ", ".join(f"{name} ({own.ip})" for name, own in listed())
    return f"set ANYCOMM_IFNAME on {socket.gethostname()} to one of {known or 'its interfaces'}"
