"""Gets every rank a connection to the hub on rank 0's host, and the secret to prove there.

All ranks first gather at rank 0's rendezvous server. On its host that is an abstract unix
socket. From other hosts it is the port that the user named or, where the launcher or an adopted
group can broadcast an address record, any free one.

A job's meetings all have the same name, so it doesn't matter how many a rank has had before. They
can't mix, because a server stops listening before any rank hears how its meeting ended.
"""

import os
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from anycomm._control import interfaces, meeting, network, protocol, sockets
from anycomm._control.handshake import Credentials
from anycomm._control.meeting import Deadline
from anycomm._control.protocol import AddressRecord, Redirect
from anycomm._control.rendezvous_client import ServerAddress, wait_for_redirect
from anycomm._control.rendezvous_server import RendezvousServer
from anycomm._core import clock
from anycomm._errors import CommError, PeerLostError
from anycomm.plugin._hooks import Broadcast, Launch
from anycomm.plugin._registry import registry


class Hub(Protocol):
    """Rank 0's lease on the hub."""

    hub_id: str

    def open_session(self, listener: socket.socket, secret: bytes, /) -> None: ...


class Met(NamedTuple):
    sock: socket.socket
    """Connected to the hub. The handshake is still to be made."""
    secret: bytes
    hub_id: str


_RECORD_BYTES = 1024
_PORT_SECONDS = 3.0
"""How long a port that other hosts need may stay taken before init gives up."""
_LOCAL_JOB_NAMES = ("env:", "torchrun:", "paddle:", "process:")
"""These hold an address, a restart count or a process id, which may differ from host to host."""


@dataclass
class _Invitation:
    """What an address record says. It stands until all ranks have come, however many tries that
    takes, since a late rank may read the record that an earlier try left for it."""

    job: str = ""
    tag: str = field(default_factory=lambda: os.urandom(16).hex())
    secret: bytes = field(default_factory=lambda: os.urandom(32))
    port: int = 0
    settled: bool = False
    """Every rank has come, or is told that rank 0 has no address to give."""


# Those that went by the launcher's broadcast, whose keys they number.
_invitations: list[_Invitation] = []


def meet(launch: Launch, hub: Hub | None, timeout: float) -> Met:
    """Collective over the launcher's ranks. Only rank 0 needs a `hub`."""
    deadline = Deadline(timeout)
    named = bool(os.environ.get("ANYCOMM_ADDR"))
    several_hosts = launch.local_size not in (None, launch.size)
    address, hint = launch.address, ""
    if address and network.is_loopback(address[0]) and not several_hosts:
        if launch.local_size is None:
            hint = f"{address[0]} reaches only this host, so a job on several needs another address"
        address = None
    elif launch.local_size == launch.size and launch.job and not named:
        address = None
    elif not named:
        broadcast: Broadcast | None = registry().hook.anycomm_rendezvous(launch=launch)
        if broadcast is not None:
            return _meet_by_broadcast(broadcast, launch, hub, deadline)
        if address is None:
            hint = "if the job spans hosts, set ANYCOMM_ADDR=host:port to rank 0's on every rank"
            deadline.likely_cause = hint
    if several_hosts and address is None:
        raise CommError(
            "this job spans hosts, but nothing says where its ranks meet: set ANYCOMM_ADDR="
            "host:port to rank 0's on every rank or, under mpirun, install mpi4py"
        )
    if not launch.job:
        raise CommError(
            "the launcher's variables give a rank and a size, but nothing tells this job from "
            "another: set ANYCOMM_ADDR=host:port to rank 0's on every rank, one port for each job"
        )
    name = meeting.socket_name(launch.job)
    credentials = credentials_of(launch)
    if launch.rank != 0:
        hosts, port = ([address[0]], address[1]) if address else ([], 0)
        place = ServerAddress(name, hosts, port, hint)
        redirect = wait_for_redirect(place, credentials, launch.rank, deadline)
        return _follow(redirect, credentials, deadline)
    with RendezvousServer(name, credentials, hint) as server:
        _wait_for_all(server, deadline, address, needed=several_hosts)
        return _follow(_redirect(server, hub), credentials, deadline)


def meet_through(
    all_gather: Callable[[bytes], list[bytes]],
    rank: int,
    size: int,
    hub: Hub | None,
    timeout: float,
) -> Met:
    """Collective over the members of a group that can already gather bytes of equal length."""
    deadline = Deadline(timeout)
    rows = all_gather(meeting.this_host().encode().ljust(meeting.HOST_BYTES))
    hosts = [row.decode(errors="replace").rstrip() for row in rows]
    one_host = len(set(hosts)) == 1
    launch = Launch("none", rank, size, None, size if one_host else None, None, "")

    def broadcast(record: bytes | None) -> bytes:
        return all_gather((record or b"").ljust(_RECORD_BYTES))[0]

    return _meet_by_record(broadcast, _Invitation(), launch, hub, deadline, hosts)


def credentials_of(launch: Launch, purpose: str = "") -> Credentials:
    """For a meeting at a known address. A `purpose` keeps it apart from the job's inits."""
    job = "" if launch.job.startswith(_LOCAL_JOB_NAMES) else launch.job
    return Credentials(network.digest(purpose + job), launch.size, shared_token())


def shared_token() -> bytes:
    return os.fsencode(os.environ.get("ANYCOMM_TOKEN", ""))


def _meet_by_broadcast(
    broadcast: Broadcast, launch: Launch, hub: Hub | None, deadline: Deadline
) -> Met:
    if not _invitations or _invitations[-1].settled or _invitations[-1].job != launch.job:
        _invitations.append(_Invitation(launch.job))
    key = f"anycomm/{len(_invitations)}"

    def send(record: bytes | None) -> bytes:
        return broadcast(key, record, deadline.left(deadline.timeout))

    return _meet_by_record(send, _invitations[-1], launch, hub, deadline)


def _meet_by_record(
    broadcast: Callable[[bytes | None], bytes],
    invitation: _Invitation,
    launch: Launch,
    hub: Hub | None,
    deadline: Deadline,
    hosts: Sequence[str] = (),
) -> Met:
    """Rank 0 listens on a free port, and broadcasts an address record that says where.

    `hosts` are the ranks', if they are known beforehand.
    """
    if launch.rank != 0:
        data = broadcast(None)
        try:
            record = read_record(data)
        except CommError:
            invitation.settled = True
            raise
        secret = shared_token() if record["secret"] is None else bytes.fromhex(record["secret"])
        credentials = Credentials(record["tag"], launch.size, secret)
        place = address_in(record, launch)
        redirect = wait_for_redirect(place, credentials, launch.rank, deadline)
        invitation.settled = True
        return _follow(redirect, credentials, deadline)

    tag, secret = invitation.tag, shared_token() or invitation.secret
    credentials = Credentials(tag, launch.size, secret)
    with RendezvousServer(meeting.socket_name(tag), credentials) as server:
        server.hosts.update(enumerate(hosts))
        addresses = []
        try:
            if launch.local_size != launch.size:
                addresses = interfaces.own_addresses()[:16]
                listener = network.listen(None, invitation.port)
                server.listen(listener)
                invitation.port = listener.getsockname()[1]
        except (CommError, OSError) as error:
            if invitation.port:
                raise CommError(f"rank 0 can't open its meeting port again: {error}", [0]) from None
            invitation.settled = True
            broadcast(_failure_record(error))
            raise
        record = AddressRecord(
            t="address",
            tag=tag,
            secret=None if shared_token() else secret.hex(),
            port=invitation.port,
            host_name=socket.gethostname(),
            addresses=addresses,
        )
        broadcast(protocol.encode(record))
        _wait_for_all(server, deadline)
        redirect = _redirect(server, hub)
        invitation.settled = True
        return _follow(redirect, credentials, deadline)


def _failure_record(error: Exception) -> bytes:
    """What rank 0 broadcasts if it has no address to give, cut to the size of a record."""
    message = meeting.to_message(CommError(f"on rank 0: {error}"[:_RECORD_BYTES], [0]))
    while len(data := protocol.encode(message)) > _RECORD_BYTES:
        message["text"] = message["text"][:-16]
    return data


def read_record(data: bytes) -> AddressRecord:
    try:
        message = next(protocol.Decoder(_RECORD_BYTES).feed(data), {})
        if message.get("t") == "failed":
            raise meeting.to_error(protocol.parse(message, protocol.Failed))
        return protocol.parse(message, AddressRecord)
    except protocol.WireError as error:
        text = f"rank 0's address can't be read ({error}); use one version of anycomm on all ranks"
        raise CommError(text, [0]) from None


def address_in(record: AddressRecord, launch: Launch) -> ServerAddress:
    name = meeting.socket_name(record["tag"])
    if not record["port"]:
        return ServerAddress(name, [], 0)
    given = [launch.address[0]] if launch.address else []
    hosts = [*given, *interfaces.neighbours(record["addresses"]), record["host_name"]]
    hint = "set ANYCOMM_ADDR=host:port if rank 0 has another address"
    return ServerAddress(name, hosts, record["port"], hint)


def _wait_for_all(
    server: RendezvousServer,
    deadline: Deadline,
    address: tuple[str, int] | None = None,
    needed: bool = False,
) -> None:
    """Listen on `address` too, once it is free. A taken port is fatal only if it is `needed`."""
    while True:
        if address:
            try:
                server.listen(open_port(*address))
                server.hint, address = "", None
            except CommError as error:
                server.hint = str(error)
                if needed and (deadline.spent() > _PORT_SECONDS or not deadline.left()):
                    raise CommError(server.hint, [0]) from None
                deadline.notice("rank 0", server.hint)
        if server.serve(deadline.left(clock.LOOK_SECONDS)):
            return
        if not deadline.left() and not (address and needed):
            raise server.absence(f"within {deadline.timeout:g} s")


def open_port(host: str, port: int) -> socket.socket:
    """A listener at a meeting address. Raises a CommError that says why it can't be had."""
    try:
        return interfaces.listen_at(host, port)
    except OSError as error:
        state = "needs privileges" if isinstance(error, PermissionError) else "is taken"
        raise CommError(
            f"port {port} on {socket.gethostname()}, where rank 0 meets other hosts, {state} "
            f"({os.strerror(error.errno or 0)}); choose a free one with MASTER_PORT or "
            "ANYCOMM_ADDR=host:port"
        ) from None


def _redirect(server: RendezvousServer, hub: Hub | None) -> Redirect:
    """Open a session where all ranks can reach it, and send them there. Gives rank 0's own way."""
    assert hub is not None
    secret = server.credentials.secret or os.urandom(32)
    remote, used = server.remote_ranks(), server.addresses_used()
    routed = [rank for rank in used if rank in remote]
    first = used[routed[0]] if routed else "127.0.0.1"
    listener, place, host = network.listen_for_session([first, *used.values()] if remote else None)
    with listener:
        hub.open_session(listener, secret)
    told = None if server.credentials.secret else secret.hex()
    redirect = Redirect(t="redirect", secret=told, place=place, host=host, hub_id=hub.hub_id)
    server.redirect(set(routed), {**redirect, "host": None})
    server.redirect(set(range(server.credentials.size)).difference(routed), redirect)
    return redirect


def _follow(redirect: Redirect, credentials: Credentials, deadline: Deadline) -> Met:
    secret = credentials.secret or bytes.fromhex(redirect["secret"] or "")
    return Met(_connect(redirect, deadline), secret, redirect["hub_id"])


def _connect(redirect: Redirect, deadline: Deadline) -> socket.socket:
    host, place = redirect["host"], redirect["place"]
    try:
        return sockets.connect(host, place, max(deadline.left(), 2.0))
    except OSError as error:
        if isinstance(place, str):
            raise PeerLostError("rank 0 ended during init", [0]) from None
        raise CommError(
            f"rank 0 answered, but its control port {host}:{place} can't be reached ({error}); "
            "allow TCP between the job's hosts on all ports",
            [0],
        ) from None
