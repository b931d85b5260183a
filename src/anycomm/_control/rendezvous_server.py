"""Rank 0's side of the rendezvous: all ranks gather here before they learn of the hub.

Holding them there tells rank 0 whether the job spans hosts, and lets every rank name those that
never came. Each message is one line of words:

    server:  anycomm-1 TAG NONCE            the server speaks first, so a stranger is sent nothing
    rank:  hello RANK SIZE HOST PROOF
    rank:  timeout                        if its own deadline passes first
    server:  go ...  |  error KIND RANKS TEXT
"""

import contextlib
import hashlib
import hmac
import os
import selectors
import socket
import struct
import sys
import time
from typing import NamedTuple

from anycomm._control import network
from anycomm._control.faults import name_ranks, spans
from anycomm._errors import CommError, CommTimeoutError, PeerLostError

GREETING = "anycomm-1"
MAX_LINE = 2048
ERRORS = {kind.__name__: kind for kind in (CommError, CommTimeoutError, PeerLostError)}

_SPARE_CONNECTIONS = 64
_NOTICE_AFTER = 10.0


class Rendezvous(NamedTuple):
    """What the ranks of one meeting agree on beforehand."""

    name: str
    """The server's abstract socket."""
    tag: str
    """Tells this meeting's server from another's on the same port."""
    size: int
    key: bytes
    """What a rank must prove it knows. Empty if the ranks share no secret yet."""

    def proof(self, nonce: str, rank: int) -> str:
        return hmac.digest(self.key, f"server {self.tag} {nonce} {rank}".encode(), "sha256").hex()


class Deadline:
    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self._start = time.monotonic()
        self._noticed = False

    def spent(self) -> float:
        return time.monotonic() - self._start

    def left(self, at_most: float = 86400.0) -> float:
        return max(0.0, min(self.timeout - self.spent(), at_most))

    def notice(self, rank: int, fault: str) -> None:
        """Say once what holds things up. It may yet clear, but the timeout can be far off."""
        if fault and not self._noticed and self.spent() > _NOTICE_AFTER:
            self._noticed = True
            print(f"anycomm: rank {rank} is still waiting: {fault}", file=sys.stderr, flush=True)


class PendingRank:
    def __init__(self, sock: socket.socket) -> None:
        self.sock = sock
        self.nonce = os.urandom(16).hex()
        self.unread = b""
        self.rank: int | None = None
        self.host = ""

    def via(self) -> str | None:
        """The address of rank 0's at which this rank arrived, if it came over a network."""
        if self.sock.family == socket.AF_UNIX:
            return None
        address = network.plain(self.sock.getsockname()[0])
        return None if network.is_loopback(address) else address


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:32]


def send_line(sock: socket.socket, line: str) -> None:
    with contextlib.suppress(OSError):  # a peer that has gone shows at the next read
        sock.sendall(line.replace("\n", " ").encode()[: MAX_LINE - 1] + b"\n", socket.MSG_NOSIGNAL)


def reset(sock: socket.socket) -> None:
    """Close with a reset: a connection in TIME_WAIT would keep the user's port taken."""
    with sock, contextlib.suppress(OSError):
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


class RendezvousServer:
    def __init__(self, meeting: Rendezvous) -> None:
        self._terms = meeting
        self._selector = selectors.DefaultSelector()
        self._listeners: list[socket.socket] = []
        self._unproven: dict[socket.socket, PendingRank] = {}
        self._refusal = ""
        self.arrived: dict[int, PendingRank] = {}
        self.hint = ""
        """What may explain an absence."""
        try:
            self.open(network.listen_locally(meeting.name))
        except OSError as error:
            self._selector.close()
            raise CommError(
                f"rank 0 can't open its meeting point ({os.strerror(error.errno or 0)}): another "
                "process on this host is rank 0 of a job with the same identity; give each job "
                "its own MASTER_PORT, and each process its own RANK",
                [0],
            ) from None
        if meeting.size > 64:
            _allow_descriptors(2 * meeting.size + 1024)

    def open(self, listener: socket.socket) -> None:
        listener.setblocking(False)
        self._listeners.append(listener)
        self._selector.register(listener, selectors.EVENT_READ)

    def serve(self, seconds: float) -> bool:
        """Handle what arrives within that time. True once every rank is here."""
        for key, _ in self._selector.select(seconds):
            if isinstance(key.data, PendingRank):
                self._read(key.data)
            elif isinstance(key.fileobj, socket.socket):
                self._accept(key.fileobj)
        return len(self.arrived) == self._terms.size - 1

    def absence(self, when: str) -> CommError:
        missing = [rank for rank in range(1, self._terms.size) if rank not in self.arrived]
        who = f"{name_ranks(missing)} of {self._terms.size}"
        advice = "check that every rank was started and calls init"
        causes = "; ".join(filter(None, [self.hint, self._refusal, advice]))
        return CommTimeoutError(f"{who} did not reach init {when}; {causes}", missing)

    def stop_listening(self) -> None:
        """Called before any answer is sent, so the port is free when any rank's init returns."""
        while self._listeners:
            self._listeners.pop().close()
        while self._unproven:
            reset(self._unproven.popitem()[0])

    def close(self, error: BaseException | None = None) -> None:
        self.stop_listening()
        for pending in self.arrived.values():
            if isinstance(error, CommError):
                send_line(pending.sock, _error_line(error))
            pending.sock.close()
        self._selector.close()

    def _accept(self, listener: socket.socket) -> None:
        try:
            sock, _ = listener.accept()
        except (BlockingIOError, ConnectionError):
            return
        if sock.family == socket.AF_UNIX and not network.is_own_user(sock):
            sock.close()
            return
        if len(self._unproven) >= self._terms.size + _SPARE_CONNECTIONS:
            self._drop(next(iter(self._unproven.values())))
        sock.setblocking(False)
        pending = self._unproven[sock] = PendingRank(sock)
        self._selector.register(sock, selectors.EVENT_READ, pending)
        send_line(sock, f"{GREETING} {self._terms.tag} {pending.nonce}")

    def _drop(self, pending: PendingRank, reason: str = "") -> None:
        self._selector.unregister(pending.sock)
        del self._unproven[pending.sock]
        if reason:
            self._refusal = f"a process was turned away as {reason}"
            send_line(
                pending.sock, _error_line(CommError(f"rank 0 turned this process away as {reason}"))
            )
            pending.sock.close()
        else:
            reset(pending.sock)

    def _read(self, pending: PendingRank) -> None:
        if pending.sock.fileno() < 0:  # dropped earlier in this round
            return
        try:
            data = pending.sock.recv(MAX_LINE)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if pending.rank is not None:
            if not data:
                message = f"rank {pending.rank} ended or was interrupted while it waited in init"
                raise PeerLostError(message, [pending.rank])
            if len(self.arrived) < self._terms.size - 1:
                raise self.absence(f"before the timeout of rank {pending.rank}")
            return
        pending.unread += data
        if not data or len(pending.unread) > MAX_LINE:
            self._drop(pending)
        elif b"\n" in pending.unread:
            self._admit(pending)

    def _admit(self, pending: PendingRank) -> None:
        try:
            word, rank_text, size_text, host, proof = pending.unread.decode("ascii").split()[:5]
            rank, size = int(rank_text), int(size_text)
        except ValueError:
            return self._drop(pending)
        if word != "hello":
            return self._drop(pending)
        if not hmac.compare_digest(proof, self._terms.proof(pending.nonce, rank)):
            return self._drop(pending, "its ANYCOMM_TOKEN differs from rank 0's; set one on all")
        if size != self._terms.size:
            return self._drop(
                pending,
                f"its world has {size} ranks and rank 0's has {self._terms.size}; give all ranks "
                "one WORLD_SIZE, and each job its own MASTER_PORT",
            )
        if rank in self.arrived or not 0 < rank < size:
            return self._drop(
                pending,
                f"rank {rank} is taken; give each process its own RANK, and each job its own "
                "MASTER_PORT",
            )
        pending.rank, pending.host = rank, host
        self.arrived[rank] = self._unproven.pop(pending.sock)
        return None


def _error_line(error: CommError) -> str:
    kind = type(error).__name__ if type(error) in ERRORS.values() else "CommError"
    ranks = spans(error.ranks)
    if len(ranks) > MAX_LINE // 2:
        ranks = ranks[: MAX_LINE // 2].rpartition(",")[0]
    return f"error {kind} [{ranks}] {error}"


def _allow_descriptors(count: int) -> None:
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < count:
        resource.setrlimit(resource.RLIMIT_NOFILE, (count if hard < 0 else min(count, hard), hard))
