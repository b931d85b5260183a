"""The other ranks' side of the rendezvous: find rank 0's server, and wait for its redirect."""

import os
import socket
import threading
from collections.abc import Sequence
from typing import NamedTuple

from anycomm._control import meeting, network, protocol, sockets
from anycomm._control.client import Client
from anycomm._control.faults import with_hosts
from anycomm._control.handshake import Credentials, RefusedError
from anycomm._control.meeting import Deadline
from anycomm._control.protocol import Challenge, Redirect
from anycomm._errors import CommError, CommTimeoutError, PeerLostError

_ATTEMPT_SECONDS = 3.0
_REPLY_SECONDS = 2.0
"""How long rank 0 gets to reply even when the deadline has passed."""


class ServerAddress(NamedTuple):
    """Where the rendezvous server may be: at an abstract socket, or a port of one of the hosts."""

    name: str
    hosts: Sequence[str]
    port: int
    hint: str = ""
    """What may explain why it is not there."""


class _Found(NamedTuple):
    """A connection to the right server, and the challenge that showed it to be that."""

    client: Client
    challenge: Challenge


def wait_for_redirect(
    address: ServerAddress, credentials: Credentials, rank: int, deadline: Deadline
) -> Redirect:
    """Where the hub is. If it is at a port, the redirect's host is filled in."""
    while True:
        found = find_server(address, credentials, rank, deadline)
        if redirect := _attend(found, credentials, rank, deadline):
            return redirect


def _attend(
    found: _Found, credentials: Credentials, rank: int, deadline: Deadline
) -> Redirect | None:
    """None if that meeting ended before it admitted this rank, who may be in time for the next."""
    client, challenge = found
    sock, admitted = client.sock, False
    hosts = {rank: meeting.this_host()}
    try:
        peer = None if sock.family == socket.AF_UNIX else network.plain(sock.getpeername()[0])
        seconds = max(deadline.left(), _REPLY_SECONDS)
        hosts[0] = client.authenticate(credentials, challenge, rank, hosts[rank], seconds)
        admitted = True
        if (reply := client.receive(deadline.timeout - deadline.spent())) is None:
            client.send(protocol.Expired(t="expired"))  # only rank 0 knows who is missing
            reply = client.expect(_REPLY_SECONDS)
        if reply["t"] != "failed":
            redirect = protocol.parse(reply, Redirect)
            redirect["host"] = redirect["host"] or peer
            return redirect
        failure = meeting.to_error(protocol.parse(reply, protocol.Failed))
        hosts.clear()  # rank 0 has named those that it knows
    except RefusedError as error:
        failure = CommError(f"rank 0 turned this process away as {error}")
    except protocol.WireError as error:
        failure = CommError(f"rank {rank} can't trust what answered as rank 0: {error}", [0])
    except TimeoutError:
        text = f"rank 0 reached init, but stopped answering for {deadline.timeout:g} s"
        failure = CommTimeoutError(text, [0])
    except OSError:
        if not admitted and deadline.left():
            return None
        failure = PeerLostError("rank 0 ended or was interrupted while it waited in init", [0])
    finally:
        sockets.reset(sock)
    raise with_hosts(failure, failure.ranks, hosts)


def find_server(
    address: ServerAddress, credentials: Credentials, rank: int, deadline: Deadline
) -> _Found:
    """Try the abstract socket and the port side by side, until the server is at one."""
    connector = _TcpConnector(address, credentials)
    problem = ""
    try:
        while True:
            try:
                sock = sockets.connect_locally(address.name)
                if found := _identify(sock, credentials, max(deadline.left(), _REPLY_SECONDS)):
                    return found
            except PermissionError as error:
                problem = str(error)
            except OSError:
                pass  # not there yet, or on another host
            if address.hosts and connector.ident is None:
                connector.start()
            # Retry quickly at first, for start-up time, and less often if rank 0 is late.
            if connector.ready.wait(deadline.left(min(0.001 + deadline.spent() / 100, 0.1))):
                return connector.take()
            deadline.notice(f"rank {rank}", problem or connector.problems(lasting=True))
            if not deadline.left():
                advice = "check that rank 0 was started and calls init"
                causes = "; ".join(
                    filter(None, [problem, connector.problems(), address.hint, advice])
                )
                raise CommTimeoutError(
                    f"rank {rank} did not find rank 0 within {deadline.timeout:g} s; {causes}", [0]
                )
    finally:
        connector.stop()


def _identify(sock: socket.socket, credentials: Credentials, seconds: float) -> _Found | None:
    """Closes the socket unless this rendezvous's server is behind it."""
    found = None
    try:
        client = Client(sock)
        found = _Found(client, client.await_challenge(credentials, seconds))
    except (OSError, protocol.WireError):
        pass
    finally:
        if found is None:
            sockets.reset(sock)
    return found


class _TcpConnector(threading.Thread):
    """Tries rank 0's port until it answers. A thread, as a name lookup can't be interrupted."""

    def __init__(self, address: ServerAddress, credentials: Credentials) -> None:
        super().__init__(name="anycomm-connector", daemon=True)
        self._credentials, self._port = credentials, address.port
        # This thread writes these two and the caller reads them. The dict's keys never change.
        self._problems = {h: f"nothing came back from {h}:{address.port}" for h in address.hosts}
        self._refused: set[str] = set()
        # The lock orders `stop` against a late success, so one of the two closes the connection.
        self._lock = threading.Lock()
        self._stopped = threading.Event()
        self._found: _Found | None = None
        self.ready = threading.Event()
        """Once it is set, this thread is done and the caller may `take` the connection."""

    def problems(self, lasting: bool = False) -> str:
        """What went wrong last. A refused connection is not lasting: rank 0 may just be late."""
        return "" if lasting and self._refused else "; ".join(self._problems.values())

    def take(self) -> _Found:
        found, self._found = self._found, None
        assert found is not None
        return found

    def stop(self) -> None:
        with self._lock:
            self._stopped.set()
            if self._found:
                sockets.reset(self.take().client.sock)

    def run(self) -> None:
        pause = 0.002
        while not self._stopped.wait(pause):
            pause = min(pause * 1.3, 0.25)
            for host in self._problems:
                if not self._stopped.is_set() and (found := self._try(host)):
                    with self._lock:
                        if self._stopped.is_set():
                            sockets.reset(found.client.sock)
                        else:
                            self._found = found
                            self.ready.set()
                    return

    def _try(self, host: str) -> _Found | None:
        where = f"{host}:{self._port}"
        self._refused.discard(host)
        try:
            sock = socket.create_connection((host, self._port), _ATTEMPT_SECONDS)
        except (socket.gaierror, UnicodeError):
            self._problems[host] = (
                f"the host name {host!r} does not resolve on {socket.gethostname()}; set "
                "MASTER_ADDR, or ANYCOMM_ADDR=host:port, to an IP address of rank 0"
            )
        except ConnectionRefusedError:
            self._refused.add(host)
            self._problems[host] = f"nothing listens on {where}"
        except OSError as error:
            why = os.strerror(error.errno) if error.errno else "no answer"
            self._problems[host] = f"{where} can't be reached ({why}); check routes and firewalls"
        else:
            self._problems[host] = (
                f"the port {where} is taken by another program or job; choose a free one with "
                "MASTER_PORT or ANYCOMM_ADDR=host:port"
            )
            return _identify(sock, self._credentials, _ATTEMPT_SECONDS)
        return None
