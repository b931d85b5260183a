"""The other ranks' side of the rendezvous: find rank 0's door, and wait there for its answer."""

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
    Terms,
    digest,
    hang_up,
    say,
)
from anycomm._errors import CommError, CommTimeoutError, PeerLostError

_ATTEMPT = 3.0
_LAST_WORD = 2.0


class Knock(NamedTuple):
    """A connection on which the right door has spoken."""

    sock: socket.socket
    nonce: str


def visit(
    terms: Terms, rank: int, hosts: Sequence[str], port: int, deadline: Deadline, hint: str = ""
) -> tuple[list[str], str | None]:
    """Rank 0's answer, and its IP address if it was reached by TCP."""
    sock, nonce = _find(terms, rank, hosts, port, deadline, hint)
    try:
        peer = None if sock.family == socket.AF_UNIX else network.plain(sock.getpeername()[0])
        host = digest(network.host_key())
        say(sock, f"hello {rank} {terms.size} {host} {terms.proof(nonce, rank)}")
        line = _answer(sock, deadline)
    except TimeoutError:
        message = f"rank 0 reached init, but stopped answering for {deadline.timeout:g} s"
        raise CommTimeoutError(message, [0]) from None
    except OSError:
        line = ""
    finally:
        hang_up(sock)
    if line.startswith("go "):
        return line.split()[1:], peer
    if line.startswith("error "):
        _, kind, spans, text = line.split(" ", 3)
        runs = [run.split("-") for run in spans.strip("[]").split(",") if run]
        ranks = [r for run in runs for r in range(int(run[0]), min(int(run[-1]) + 1, terms.size))]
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
    say(sock, "timeout")  # only rank 0 knows who is missing
    return _read_line(sock, _LAST_WORD)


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
    terms: Terms, rank: int, hosts: Sequence[str], port: int, deadline: Deadline, hint: str
) -> Knock:
    dialer = _Dialer(terms, hosts, port)
    fault = ""
    try:
        while True:
            try:
                sock = connect_locally(terms.name)
                if knock := _greeted(sock, terms, max(deadline.left(), _LAST_WORD)):
                    return knock
            except PermissionError as error:
                fault = str(error)
            except OSError:
                pass  # not there yet, or on another host
            if hosts and dialer.ident is None:
                dialer.start()
            # Quick at first, for start-up time; slower for a rank 0 that is long in coming.
            if dialer.found.wait(deadline.left(min(0.001 + deadline.spent() / 100, 0.1))):
                return dialer.take()
            deadline.notice(rank, fault or dialer.fault(lasting=True))
            if not deadline.left():
                advice = "check that rank 0 was started and calls init"
                causes = "; ".join(filter(None, [fault, dialer.fault(), hint, advice]))
                raise CommTimeoutError(
                    f"rank {rank} did not find rank 0 within {deadline.timeout:g} s; {causes}", [0]
                )
    finally:
        dialer.stop()


def _greeted(sock: socket.socket, terms: Terms, seconds: float) -> Knock | None:
    """Closes the socket unless this meeting's door is behind it."""
    knock = None
    try:
        words = _read_line(sock, seconds).split()
        if len(words) == 3 and words[:2] == [GREETING, terms.tag]:
            knock = Knock(sock, words[2])
    except OSError:
        pass
    finally:
        if knock is None:
            hang_up(sock)
    return knock


class _Dialer(threading.Thread):
    """Tries rank 0's port until it answers. A thread, as a name lookup can't be interrupted."""

    def __init__(self, terms: Terms, hosts: Sequence[str], port: int) -> None:
        super().__init__(name="anycomm-dialer", daemon=True)
        self._terms, self._port = terms, port
        self._faults = {host: f"nothing came back from {host}:{port}" for host in hosts}
        self._refused: set[str] = set()
        self._stopped = threading.Event()
        self._lock = threading.Lock()
        self._knock: Knock | None = None
        self.found = threading.Event()

    def fault(self, lasting: bool = False) -> str:
        """What went wrong last. A refusal is not lasting: rank 0 may just be late."""
        return "" if lasting and self._refused else "; ".join(self._faults.values())

    def take(self) -> Knock:
        knock, self._knock = self._knock, None
        assert knock is not None
        return knock

    def stop(self) -> None:
        with self._lock:
            self._stopped.set()
            if self._knock:
                hang_up(self.take().sock)

    def run(self) -> None:
        pause = 0.002
        while not self._stopped.wait(pause):
            pause = min(pause * 1.3, 0.25)
            for host in self._faults:
                if not self._stopped.is_set() and (knock := self._try(host)):
                    with self._lock:
                        if self._stopped.is_set():
                            hang_up(knock.sock)
                        else:
                            self._knock = knock
                            self.found.set()
                    return

    def _try(self, host: str) -> Knock | None:
        where = f"{host}:{self._port}"
        self._refused.discard(host)
        try:
            sock = socket.create_connection((host, self._port), _ATTEMPT)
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
            return _greeted(sock, self._terms, _ATTEMPT)
        return None
