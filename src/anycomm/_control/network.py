"""Which host this is, and its listeners. The hub imports this, so it stays light."""

import hashlib
import os
import re
import socket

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


def listen(host: str | None, port: int) -> socket.socket:
    """A TCP listener on one of this host's IP addresses, or on all of them."""
    if host is None and socket.has_dualstack_ipv6():
        return socket.create_server(
            ("", port), family=socket.AF_INET6, backlog=BACKLOG, dualstack_ipv6=True
        )
    family = socket.AF_INET6 if host and ":" in host else socket.AF_INET
    return socket.create_server((host or "", port), family=family, backlog=BACKLOG)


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
