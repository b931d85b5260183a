"""Rank 0's side of the rendezvous: a door at which all ranks gather before they learn of the hub.

Holding them there tells rank 0 whether the job spans hosts, and lets every rank name those that
never came. Each message is one line of words:

    door:  anycomm-1 TAG NONCE            the door speaks first, so a stranger is sent nothing
    rank:  hello RANK SIZE HOST PROOF
    rank:  timeout                        if its own deadline passes first
    door:  go ...  |  error KIND RANKS TEXT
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
from collections.abc import Iterable
from typing import NamedTuple

from anycomm._control import network
from anycomm._control.faults import name_ranks
from anycomm._errors import CommError, CommTimeoutError, PeerLostError

GREETING = "anycomm-1"
MAX_LINE = 2048
ERRORS = {kind.__name__: kind for kind in (CommError, CommTimeoutError, PeerLostError)}

_SPARE_SEATS = 64
_NOTICE_AFTER = 10.0


class Terms(NamedTuple):
    """What the ranks of one meeting agree on beforehand."""

    name: str
    """The door's abstract socket."""
    tag: str
    """Tells this meeting's door from another's on the same port."""
    size: int
    key: bytes
    """What a rank must prove it knows. Empty if the ranks share no secret yet."""

    def proof(self, nonce: str, rank: int) -> str:
        return hmac.digest(self.key, f"door {self.tag} {nonce} {rank}".encode(), "sha256").hex()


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


class Guest:
    def __init__(self, sock: socket.socket) -> None:
        self.sock = sock
        self.nonce = os.urandom(16).hex()
        self.unread = b""
        self.rank: int | None = None
        self.host = ""

    def via(self) -> str | None:
        """The address of rank 0's at which this guest arrived, if it came over a network."""
        if self.sock.family == socket.AF_UNIX:
            return None
        address = network.plain(self.sock.getsockname()[0])
        return None if network.is_loopback(address) else address


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:32]


def say(sock: socket.socket, line: str) -> None:
    with contextlib.suppress(OSError):  # a peer that has gone shows at the next read
        sock.sendall(line.replace("\n", " ").encode()[: MAX_LINE - 1] + b"\n", socket.MSG_NOSIGNAL)


def hang_up(sock: socket.socket) -> None:
    """Close with a reset: a connection in TIME_WAIT would keep the user's port taken."""
    with sock, contextlib.suppress(OSError):
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


def spans(ranks: Iterable[int]) -> str:
    """`1,4-6` for 1, 4, 5 and 6."""
    return name_ranks(ranks).partition(" ")[2].replace(" ", "")


class Door:
    def __init__(self, terms: Terms) -> None:
        self._terms = terms
        self._selector = selectors.DefaultSelector()
        self._listeners: list[socket.socket] = []
        self._strangers: dict[socket.socket, Guest] = {}
        self._refusal = ""
        self.guests: dict[int, Guest] = {}
        self.hint = ""
        """What may explain an absence."""
        try:
            self.open(network.listen_locally(terms.name))
        except OSError as error:
            self._selector.close()
            raise CommError(
                f"rank 0 can't open its meeting point ({os.strerror(error.errno or 0)}): another "
                "process on this host is rank 0 of a job with the same identity; give each job "
                "its own MASTER_PORT, and each process its own RANK",
                [0],
            ) from None
        if terms.size > 64:
            _allow_descriptors(2 * terms.size + 1024)

    def open(self, listener: socket.socket) -> None:
        listener.setblocking(False)
        self._listeners.append(listener)
        self._selector.register(listener, selectors.EVENT_READ)

    def serve(self, seconds: float) -> bool:
        """Handle what arrives within that time. True once every rank is here."""
        for key, _ in self._selector.select(seconds):
            if isinstance(key.data, Guest):
                self._read(key.data)
            elif isinstance(key.fileobj, socket.socket):
                self._accept(key.fileobj)
        return len(self.guests) == self._terms.size - 1

    def absence(self, when: str) -> CommError:
        missing = [rank for rank in range(1, self._terms.size) if rank not in self.guests]
        who = f"{name_ranks(missing)} of {self._terms.size}"
        advice = "check that every rank was started and calls init"
        causes = "; ".join(filter(None, [self.hint, self._refusal, advice]))
        return CommTimeoutError(f"{who} did not reach init {when}; {causes}", missing)

    def shut(self) -> None:
        """Stop listening. It comes before any answer, so that a rank that goes on finds no door."""
        while self._listeners:
            self._listeners.pop().close()
        while self._strangers:
            hang_up(self._strangers.popitem()[0])

    def close(self, error: BaseException | None = None) -> None:
        self.shut()
        for guest in self.guests.values():
            if isinstance(error, CommError):
                say(guest.sock, _error_line(error))
            guest.sock.close()
        self._selector.close()

    def _accept(self, listener: socket.socket) -> None:
        try:
            sock, _ = listener.accept()
        except (BlockingIOError, ConnectionError):
            return
        if sock.family == socket.AF_UNIX and not network.is_own_user(sock):
            sock.close()
            return
        if len(self._strangers) >= self._terms.size + _SPARE_SEATS:
            self._drop(next(iter(self._strangers.values())))
        sock.setblocking(False)
        guest = self._strangers[sock] = Guest(sock)
        self._selector.register(sock, selectors.EVENT_READ, guest)
        say(sock, f"{GREETING} {self._terms.tag} {guest.nonce}")

    def _drop(self, guest: Guest, reason: str = "") -> None:
        self._selector.unregister(guest.sock)
        del self._strangers[guest.sock]
        if reason:
            self._refusal = f"a process was turned away as {reason}"
            say(guest.sock, _error_line(CommError(f"rank 0 turned this process away as {reason}")))
            guest.sock.close()
        else:
            hang_up(guest.sock)

    def _read(self, guest: Guest) -> None:
        if guest.sock.fileno() < 0:  # dropped earlier in this round
            return
        try:
            data = guest.sock.recv(MAX_LINE)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if guest.rank is not None:
            if not data:
                message = f"rank {guest.rank} ended or was interrupted while it waited in init"
                raise PeerLostError(message, [guest.rank])
            if len(self.guests) < self._terms.size - 1:
                raise self.absence(f"before the timeout of rank {guest.rank}")
            return
        guest.unread += data
        if not data or len(guest.unread) > MAX_LINE:
            self._drop(guest)
        elif b"\n" in guest.unread:
            self._admit(guest)

    def _admit(self, guest: Guest) -> None:
        try:
            word, rank_text, size_text, host, proof = guest.unread.decode("ascii").split()[:5]
            rank, size = int(rank_text), int(size_text)
        except ValueError:
            return self._drop(guest)
        if word != "hello":
            return self._drop(guest)
        if not hmac.compare_digest(proof, self._terms.proof(guest.nonce, rank)):
            return self._drop(guest, "its ANYCOMM_TOKEN differs from rank 0's; set one on all")
        if size != self._terms.size:
            return self._drop(
                guest,
                f"its world has {size} ranks and rank 0's has {self._terms.size}; give all ranks "
                "one WORLD_SIZE, and each job its own MASTER_PORT",
            )
        if rank in self.guests or not 0 < rank < size:
            return self._drop(
                guest,
                f"rank {rank} is taken; give each process its own RANK, and each job its own "
                "MASTER_PORT",
            )
        guest.rank, guest.host = rank, host
        self.guests[rank] = self._strangers.pop(guest.sock)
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
