"""Gets every rank a connection to the hub that rank 0 starts, and the job's secret.

All ranks first gather at rank 0's rendezvous server. On its host that is an abstract unix
socket. From other hosts it is the port that the user named or, where the launcher or an adopted
group can broadcast, any free one.
"""

import itertools
import os
import socket
from collections.abc import Callable
from typing import Protocol

from anycomm._control import network, rendezvous_client
from anycomm._control.rendezvous_server import (
    Deadline,
    Rendezvous,
    RendezvousServer,
    digest,
    send_line,
)
from anycomm._errors import CommError, PeerLostError
from anycomm.plugin._hooks import Broadcast, Launch
from anycomm.plugin._registry import registry


class Hub(Protocol):
    def add_listener(self, sock: socket.socket, /) -> None: ...


StartHub = Callable[[bytes], Hub]
Meeting = tuple[socket.socket, bytes]

_RECORD_BYTES = 1024
_PORT_PATIENCE = 3.0

_inits = itertools.count()


def meet(launch: Launch, start_hub: StartHub, timeout: float) -> Meeting:
    """This rank's socket to the hub, and the secret. Collective over the launcher's ranks."""
    number, deadline = next(_inits), Deadline(timeout)
    named = bool(os.environ.get("ANYCOMM_ADDR"))
    several_hosts = launch.local_size not in (None, launch.size)
    address, hint = launch.address, ""
    if address and network.is_loopback(address[0]) and not several_hosts:
        if launch.local_size is None:
            hint = f"{address[0]} reaches only this host, so a job on several needs another address"
        address = None
    elif launch.local_size == launch.size and not named:
        address = None
    elif not named:
        broadcast: Broadcast | None = registry().hook.anycomm_rendezvous(launch=launch)
        if broadcast is not None:
            return _meet_by_record(
                lambda record: broadcast(f"anycomm/{number}", record, deadline.left(timeout)),
                launch,
                start_hub,
                deadline,
            )
    if several_hosts and address is None:
        raise CommError(
            "this job spans hosts, but nothing says where its ranks meet: set ANYCOMM_ADDR="
            "host:port to rank 0's on every rank or, under mpirun, install mpi4py"
        )
    name = _socket_name(f"{launch.job}/{number}")
    # Hosts may spell the address differently, and count restarts differently.
    job = launch.job if launch.launcher in ("slurm", "openmpi", "anycomm") else ""
    meeting = Rendezvous(name, digest(f"{job}/{number}"), launch.size, _token())
    if launch.rank != 0:
        hosts, port = ([address[0]], address[1]) if address else ([], 0)
        return _join(meeting, launch.rank, hosts, port, deadline, hint)
    return _serve(meeting, start_hub, deadline, address=address, needed=several_hosts, hint=hint)


def meet_through(
    all_gather: Callable[[bytes], list[bytes]],
    rank: int,
    size: int,
    start_hub: StartHub,
    timeout: float,
) -> Meeting:
    """Likewise among the members of a group that can already gather bytes of equal length."""
    deadline = Deadline(timeout)
    one_host = len(set(all_gather(digest(network.host_key()).encode()))) == 1
    launch = Launch("none", rank, size, None, size if one_host else None, None, "")

    def share(record: bytes | None) -> bytes:
        return all_gather((record or b"").ljust(_RECORD_BYTES))[0]

    return _meet_by_record(share, launch, start_hub, deadline)


def _token() -> bytes:
    return os.fsencode(os.environ.get("ANYCOMM_TOKEN", ""))


def _socket_name(identity: str) -> str:
    return f"anycomm-server-{os.geteuid()}-{digest(identity)}"


def _meet_by_record(
    share: Callable[[bytes | None], bytes], launch: Launch, start_hub: StartHub, deadline: Deadline
) -> Meeting:
    """Rank 0 opens its server on a free port and hands round a record that says where."""
    if launch.rank != 0:
        words = share(None).decode().split()
        if words[0] == "error":
            raise CommError(f"on rank 0: {' '.join(words[1:])}", [0])
        tag, secret, port, host_name, *addresses = words
        key = _token() if secret == "-" else bytes.fromhex(secret)
        hosts = []
        if int(port):
            given = [launch.address[0]] if launch.address else []
            hosts = [*given, *network.neighbours(addresses), host_name]
        meeting = Rendezvous(_socket_name(tag), tag, launch.size, key)
        hint = "set ANYCOMM_ADDR=host:port if rank 0 has another address" if hosts else ""
        return _join(meeting, launch.rank, hosts, int(port), deadline, hint)

    tag = os.urandom(16).hex()
    meeting = Rendezvous(_socket_name(tag), tag, launch.size, _token() or os.urandom(32))

    def announce(server: RendezvousServer) -> None:
        port, addresses = 0, []
        try:
            if launch.local_size != launch.size:
                addresses = network.own_addresses()[:16]
                listener = network.listen(None, 0)
                server.open(listener)
                port = listener.getsockname()[1]
        except (CommError, OSError) as error:
            share(f"error {error}".encode()[:_RECORD_BYTES])
            raise
        secret = "-" if _token() else meeting.key.hex()
        share(" ".join([tag, secret, str(port), socket.gethostname(), *addresses]).encode())

    return _serve(meeting, start_hub, deadline, announce=announce)


def _serve(
    meeting: Rendezvous,
    start_hub: StartHub,
    deadline: Deadline,
    *,
    announce: Callable[[RendezvousServer], None] | None = None,
    address: tuple[str, int] | None = None,
    needed: bool = False,
    hint: str = "",
) -> Meeting:
    secret = meeting.key or os.urandom(32)
    server = RendezvousServer(meeting)
    server.hint = hint
    try:
        hub = start_hub(secret)
        name = f"anycomm-hub-{os.urandom(16).hex()}"
        with network.listen_locally(name) as listener:
            hub.add_listener(listener)
        if announce:
            announce(server)
        _gather(server, address, needed, deadline)
        server.stop_listening()
        sock = _redirect(server, hub, name, "-" if meeting.key else secret.hex(), deadline)
    except BaseException as error:
        server.close(error)
        raise
    server.close()
    return sock, secret


def _gather(
    server: RendezvousServer, address: tuple[str, int] | None, needed: bool, deadline: Deadline
) -> None:
    """Wait for all ranks. A taken port is fatal only if some rank is known to need it."""
    while True:
        if address:
            server.hint = _open_port(server, *address)
            if not server.hint:
                address = None
            elif needed and (deadline.spent() > _PORT_PATIENCE or not deadline.left()):
                raise CommError(server.hint, [0])
            else:
                deadline.notice(0, server.hint)
        if server.serve(deadline.left(0.1 if address else 60.0)):
            return
        if not deadline.left() and not (address and needed):
            raise server.absence(f"within {deadline.timeout:g} s")


def _open_port(server: RendezvousServer, host: str, port: int) -> str:
    """Empty, or why the port can't be had."""
    # A name may resolve to loopback here and not elsewhere, so only a number narrows the listener.
    own = [str(address.ip) for _, address in network.interfaces() if not address.ip.is_loopback]
    try:
        server.open(network.listen(host if host in own else None, port))
    except OSError as error:
        state = "needs privileges" if isinstance(error, PermissionError) else "is taken"
        return (
            f"port {port} on {socket.gethostname()}, where rank 0 meets other hosts, {state} "
            f"({os.strerror(error.errno or 0)}); choose a free one with MASTER_PORT or "
            "ANYCOMM_ADDR=host:port"
        )
    return ""


def _redirect(
    server: RendezvousServer, hub: Hub, name: str, secret: str, deadline: Deadline
) -> socket.socket:
    """Send everyone on to the hub, and go there too."""
    here = digest(network.host_key())
    arrived = server.arrived.values()
    if all(pending.host == here for pending in arrived):
        place = ["unix", name]
    else:
        # Ranks on this host use the address that the others did, and so learn their own.
        used = [via for pending in arrived if pending.host != here and (via := pending.via())]
        address = used[0] if used else "127.0.0.1"
        ways_in = {address, *filter(None, (pending.via() for pending in arrived))}
        with network.listen(address if len(ways_in) == 1 else None, 0) as listener:
            hub.add_listener(listener)
            place = [address, str(listener.getsockname()[1])]
    for pending in arrived:
        remote = pending.host != here and pending.via()
        send_line(pending.sock, f"go {secret} {'same' if remote else place[0]} {place[1]}")
    return _connect(place[0], place[1], deadline)


def _join(
    meeting: Rendezvous, rank: int, hosts: list[str], port: int, deadline: Deadline, hint: str
) -> Meeting:
    (secret, host, place), peer = rendezvous_client.wait_for_redirect(
        meeting, rank, hosts, port, deadline, hint
    )
    sock = _connect(peer if host == "same" and peer else host, place, deadline)
    return sock, meeting.key or bytes.fromhex(secret)


def _connect(host: str, place: str, deadline: Deadline) -> socket.socket:
    try:
        if host == "unix":
            return rendezvous_client.connect_locally(place)
        sock = socket.create_connection((host, int(place)), max(deadline.left(), 2.0))
    except OSError as error:
        if host == "unix":
            raise PeerLostError("rank 0 ended during init", [0]) from None
        raise CommError(
            f"rank 0 answered, but its control port {host}:{place} can't be reached ({error}); "
            "allow TCP between the job's hosts on all ports",
            [0],
        ) from None
    sock.settimeout(None)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return sock
