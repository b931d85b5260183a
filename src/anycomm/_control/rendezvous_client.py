"""The other ranks' side of the rendezvous: find rank 0's server, and wait there for its answer."""

import os
import socket
import threading
from collections.abc import Sequence
from typing import NamedTuple

from anycomm._control import network
from anycomm._control.rendezvous_server import (
    ERRORS,
    GREETING,
    MAX_LINE,
    Deadline,
    Rendezvous,
    digest,
    reset,
    send_line,
)
from anycomm._errors import CommError, CommTimeoutError, PeerLostError

_ATTEMPT_SECONDS = 3.0
_REPLY_SECONDS = 2.0


class Greeted(NamedTuple):
    """A connection on which the right server has spoken."""

    sock: socket.socket
    nonce: str


def wait_for_redirect(
    meeting: Rendezvous,
    rank: int,
    hosts: Sequence[str],
    port: int,
    deadline: Deadline,
    hint: str = "",
) -> tuple[list[str], str | None]:
    """Rank 0's answer, and its IP address if it was reached by TCP."""
    sock, nonce = _find(meeting, rank, hosts, port, deadline, hint)
    try:
        peer = None if sock.family == socket.AF_UNIX else network.plain(sock.getpeername()[0])
        host = digest(network.host_key())
        send_line(sock, f"hello {rank} {meeting.size} {host} {meeting.proof(nonce, rank)}")
        line = _answer(sock, deadline)
    except TimeoutError:
        message = f"rank 0 reached init, but stopped answering for {deadline.timeout:g} s"
        raise CommTimeoutError(message, [0]) from None
    except OSError:
        line = ""
    finally:
        reset(sock)
    if line.startswith("go "):
        return line.split()[1:], peer
    if line.startswith("error "):
        _, kind, spans, text = line.split(" ", 3)
        runs = [run.split("-") for run in spans.strip("[]").split(",") if run]
        ranks = [r for run in runs for r in range(int(run[0]), min(int(run[-1]) + 1, meeting.size))]
        raise ERRORS.get(kind, CommError)(text, ranks)
    raise PeerLostError("rank 0 ended or was interrupted while it waited in init", [0])


def connect_locally(name: str) -> socket.socket:
    sock = socket.socket(socket.AF_UNIX)
    try:
        sock.settimeout(None)
        sock.connect(f"\0{name}")
        if not network.is_own_user(sock):
            raise PermissionError(f"another user holds the abstract socket {name}")
    except BaseException:
        sock.close()
        raise
    return sock


def _answer(sock: socket.socket, deadline: Deadline) -> str:
    while deadline.left():
        try:
            return _read_line(sock, deadline.left())
        except TimeoutError:
            continue
    send_line(sock, "timeout")  # only rank 0 knows who is missing
    return _read_line(sock, _REPLY_SECONDS)


def _read_line(sock: socket.socket, seconds: float) -> str:
    """Empty if the peer closed or rambled."""
    sock.settimeout(max(seconds, 0.001))
    data = b""
    while not data.endswith(b"\n"):
        part = sock.recv(MAX_LINE - len(data)) if len(data) < MAX_LINE else b""
        if not part:
            return ""
        data += part
    return data.decode(errors="replace").strip()


def _find(
    meeting: Rendezvous, rank: int, hosts: Sequence[str], port: int, deadline: Deadline, hint: str
) -> Greeted:
    connector = _TcpConnector(meeting, hosts, port)
    fault = ""
    try:
        while True:
            try:
                sock = connect_locally(meeting.name)
                if greeted := _greeted(sock, meeting, max(deadline.left(), _REPLY_SECONDS)):
                    return greeted
            except PermissionError as error:
                fault = str(error)
            except OSError:
                pass  # not there yet, or on another host
            if hosts and connector.ident is None:
                connector.start()
            # Quick at first, for start-up time; slower for a rank 0 that is long in coming.
            if connector.found.wait(deadline.left(min(0.001 + deadline.spent() / 100, 0.1))):
                return connector.take()
            deadline.notice(rank, fault or connector.fault(lasting=True))
            if not deadline.left():
                advice = "check that rank 0 was started and calls init"
                causes = "; ".join(filter(None, [fault, connector.fault(), hint, advice]))
                raise CommTimeoutError(
                    f"rank {rank} did not find rank 0 within {deadline.timeout:g} s; {causes}", [0]
                )
    finally:
        connector.stop()


def _greeted(sock: socket.socket, meeting: Rendezvous, seconds: float) -> Greeted | None:
    """Closes the socket unless this meeting's server is behind it."""
    greeted = None
    try:
        words = _read_line(sock, seconds).split()
        if len(words) == 3 and words[:2] == [GREETING, meeting.tag]:
            greeted = Greeted(sock, words[2])
    except OSError:
        pass
    finally:
        if greeted is None:
            reset(sock)
    return greeted


class _TcpConnector(threading.Thread):
    """Tries rank 0's port until it answers. A thread, as a name lookup can't be interrupted."""

    def __init__(self, meeting: Rendezvous, hosts: Sequence[str], port: int) -> None:
        super().__init__(name="anycomm-connector", daemon=True)
        self._terms, self._port = meeting, port
        self._faults = {host: f"nothing came back from {host}:{port}" for host in hosts}
        self._refused: set[str] = set()
        self._stopped = threading.Event()
        self._lock = threading.Lock()
        self._greeted_by: Greeted | None = None
        self.found = threading.Event()

    def fault(self, lasting: bool = False) -> str:
        """What went wrong last. A refusal is not lasting: rank 0 may just be late."""
        return "" if lasting and self._refused else "; ".join(self._faults.values())

    def take(self) -> Greeted:
        greeted, self._greeted_by = self._greeted_by, None
        assert greeted is not None
        return greeted

    def stop(self) -> None:
        with self._lock:
            self._stopped.set()
            if self._greeted_by:
                reset(self.take().sock)

    def run(self) -> None:
        pause = 0.002
        while not self._stopped.wait(pause):
            pause = min(pause * 1.3, 0.25)
            for host in self._faults:
                if not self._stopped.is_set() and (greeted := self._try(host)):
                    with self._lock:
                        if self._stopped.is_set():
                            reset(greeted.sock)
                        else:
                            self._greeted_by = greeted
                            self.found.set()
                    return

    def _try(self, host: str) -> Greeted | None:
        where = f"{host}:{self._port}"
        self._refused.discard(host)
        try:
            sock = socket.create_connection((host, self._port), _ATTEMPT_SECONDS)
        except (socket.gaierror, UnicodeError):
            self._faults[host] = (
                f"the host name {host!r} does not resolve on {socket.gethostname()}; set "
                "MASTER_ADDR, or ANYCOMM_ADDR=host:port, to an IP address of rank 0"
            )
        except ConnectionRefusedError:
            self._refused.add(host)
            self._faults[host] = f"nothing listens on {where}"
        except OSError as error:
            reason = os.strerror(error.errno) if error.errno else "no answer"
            self._faults[host] = f"{where} can't be reached ({reason}); check routes and firewalls"
        else:
            self._faults[host] = (
                f"the port {where} is taken by another program or job; choose a free one with "
                "MASTER_PORT or ANYCOMM_ADDR=host:port"
            )
            return _greeted(sock, self._terms, _ATTEMPT_SECONDS)
        return None
