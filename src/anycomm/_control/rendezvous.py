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
from anycomm._control.rendezvous_server import Deadline, Door, Terms, digest, say
from anycomm._errors import CommError, PeerLostError
from anycomm.plugin._hooks import Broadcast, Launch
from anycomm.plugin._registry import registry


class Hub(Protocol):
    def add_listener(self, sock: socket.socket, /) -> None: ...


StartHub = Callable[[bytes], Hub]
Meeting = tuple[socket.socket, bytes]

_CARD_BYTES = 1024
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
            return _meet_by_card(
                lambda card: broadcast(f"anycomm/{number}", card, deadline.left(timeout)),
                launch,
                start_hub,
                deadline,
            )
    if several_hosts and address is None:
        raise CommError(
            "this job spans hosts, but nothing says where its ranks meet: set ANYCOMM_ADDR="
            "host:port to rank 0's on every rank or, under mpirun, install mpi4py"
        )
    name = _door_name(f"{launch.job}/{number}")
    # Hosts may spell the address differently, and count restarts differently.
    job = launch.job if launch.launcher in ("slurm", "openmpi", "anycomm") else ""
    terms = Terms(name, digest(f"{job}/{number}"), launch.size, _token())
    if launch.rank != 0:
        hosts, port = ([address[0]], address[1]) if address else ([], 0)
        return _join(terms, launch.rank, hosts, port, deadline, hint)
    return _host(terms, start_hub, deadline, address=address, needed=several_hosts, hint=hint)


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

    def share(card: bytes | None) -> bytes:
        return all_gather((card or b"").ljust(_CARD_BYTES))[0]

    return _meet_by_card(share, launch, start_hub, deadline)


def _token() -> bytes:
    return os.fsencode(os.environ.get("ANYCOMM_TOKEN", ""))


def _door_name(identity: str) -> str:
    return f"anycomm-door-{os.geteuid()}-{digest(identity)}"


def _meet_by_card(
    share: Callable[[bytes | None], bytes], launch: Launch, start_hub: StartHub, deadline: Deadline
) -> Meeting:
    """Rank 0 opens its door on a free port and hands round a card that says where."""
    if launch.rank != 0:
        words = share(None).decode().split()
        if words[0] == "error":
            raise CommError(f"on rank 0: {' '.join(words[1:])}", [0])
        ticket, secret, port, host_name, *addresses = words
        key = _token() if secret == "-" else bytes.fromhex(secret)
        hosts = []
        if int(port):
            given = [launch.address[0]] if launch.address else []
            hosts = [*given, *network.neighbours(addresses), host_name]
        terms = Terms(_door_name(ticket), ticket, launch.size, key)
        hint = "set ANYCOMM_ADDR=host:port if rank 0 has another address" if hosts else ""
        return _join(terms, launch.rank, hosts, int(port), deadline, hint)

    ticket = os.urandom(16).hex()
    terms = Terms(_door_name(ticket), ticket, launch.size, _token() or os.urandom(32))

    def announce(door: Door) -> None:
        port, addresses = 0, []
        try:
            if launch.local_size != launch.size:
                addresses = network.own_addresses()[:16]
                listener = network.listen(None, 0)
                door.open(listener)
                port = listener.getsockname()[1]
        except (CommError, OSError) as error:
            share(f"error {error}".encode()[:_CARD_BYTES])
            raise
        secret = "-" if _token() else terms.key.hex()
        share(" ".join([ticket, secret, str(port), socket.gethostname(), *addresses]).encode())

    return _host(terms, start_hub, deadline, announce=announce)


def _host(
    terms: Terms,
    start_hub: StartHub,
    deadline: Deadline,
    *,
    announce: Callable[[Door], None] | None = None,
    address: tuple[str, int] | None = None,
    needed: bool = False,
    hint: str = "",
) -> Meeting:
    secret = terms.key or os.urandom(32)
    door = Door(terms)
    door.hint = hint
    try:
        hub = start_hub(secret)
        name = f"anycomm-hub-{os.urandom(16).hex()}"
        with network.listen_locally(name) as listener:
            hub.add_listener(listener)
        if announce:
            announce(door)
        _gather(door, address, needed, deadline)
        door.shut()
        sock = _direct(door, hub, name, "-" if terms.key else secret.hex(), deadline)
    except BaseException as error:
        door.close(error)
        raise
    door.close()
    return sock, secret


def _gather(door: Door, address: tuple[str, int] | None, needed: bool, deadline: Deadline) -> None:
    """Wait for all ranks. A taken port is fatal only if some rank is known to need it."""
    while True:
        if address:
            door.hint = _open_port(door, *address)
            if not door.hint:
                address = None
            elif needed and (deadline.spent() > _PORT_PATIENCE or not deadline.left()):
                raise CommError(door.hint, [0])
            else:
                deadline.notice(0, door.hint)
        if door.serve(deadline.left(0.1 if address else 60.0)):
            return
        if not deadline.left() and not (address and needed):
            raise door.absence(f"within {deadline.timeout:g} s")


def _open_port(door: Door, host: str, port: int) -> str:
    """Empty, or why the port can't be had."""
    # A name may resolve to loopback here and not elsewhere, so only a number narrows the listener.
    own = [str(address.ip) for _, address in network.interfaces() if not address.ip.is_loopback]
    try:
        door.open(network.listen(host if host in own else None, port))
    except OSError as error:
        state = "needs privileges" if isinstance(error, PermissionError) else "is taken"
        return (
            f"port {port} on {socket.gethostname()}, where rank 0 meets other hosts, {state} "
            f"({os.strerror(error.errno or 0)}); choose a free one with MASTER_PORT or "
            "ANYCOMM_ADDR=host:port"
        )
    return ""


def _direct(door: Door, hub: Hub, name: str, secret: str, deadline: Deadline) -> socket.socket:
    """Send everyone on to the hub, and go there too."""
    here = digest(network.host_key())
    guests = door.guests.values()
    if all(guest.host == here for guest in guests):
        place = ["unix", name]
    else:
        # Ranks on this host use the address that the others did, and so learn their own.
        used = [via for guest in guests if guest.host != here and (via := guest.via())]
        address = used[0] if used else "127.0.0.1"
        ways_in = {address, *filter(None, (guest.via() for guest in guests))}
        with network.listen(address if len(ways_in) == 1 else None, 0) as listener:
            hub.add_listener(listener)
            place = [address, str(listener.getsockname()[1])]
    for guest in guests:
        remote = guest.host != here and guest.via()
        say(guest.sock, f"go {secret} {'same' if remote else place[0]} {place[1]}")
    return _connect(place[0], place[1], deadline)


def _join(
    terms: Terms, rank: int, hosts: list[str], port: int, deadline: Deadline, hint: str
) -> Meeting:
    (secret, host, place), peer = rendezvous_client.visit(terms, rank, hosts, port, deadline, hint)
    sock = _connect(peer if host == "same" and peer else host, place, deadline)
    return sock, terms.key or bytes.fromhex(secret)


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
