"""A rank's end of the protocol, for both the rendezvous and the hub."""

import contextlib
import math
import select
import socket
import struct
import threading

from anycomm._control import handshake, protocol, sockets
from anycomm._control.faults import HUB
from anycomm._control.handshake import Credentials
from anycomm._control.protocol import Challenge, Message, Outgoing
from anycomm._core import clock
from anycomm._errors import CommError, CommTimeoutError

_LONGEST_SEND = struct.pack("ll", 0, 100_000)  # a timeval


class Client:
    """A connection to a server. Any thread may send; one thread at a time may receive."""

    def __init__(
        self,
        sock: socket.socket,
        link_timeout: float | None = None,
        limit: int = protocol.HANDSHAKE_LIMIT,
    ) -> None:
        self.sock = sock
        # Keeps frames whole. It is reentrant since a signal handler may send inside a send.
        self._sending = threading.RLock()
        self._unsent = bytearray()  # under that lock; only the receiving thread takes from it
        # These three belong to the receiving thread.
        self._decoder = protocol.Decoder(limit)
        self._poll = select.poll()
        self._peeked = 0
        self.server_host = ""
        self.leaves_unread = False
        """Messages stay in the socket until the caller has come back for more, for an Alarm."""
        sock.setblocking(True)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, _LONGEST_SEND)
        sockets.configure(sock, link_timeout)

    def send(self, message: Outgoing) -> None:
        """What the server doesn't soon take is left for `receive` to send. That also reports a
        lost connection."""
        data = protocol.encode(message)
        with self._sending:
            sent = 0 if self._unsent else self._write(data)
            self._unsent += data[sent:]

    @property
    def backlog(self) -> int:
        """The bytes that are waiting for the server to read."""
        return len(self._unsent)

    def _write(self, data: bytes | bytearray, flags: int = 0) -> int:
        """How many of the bytes have been dealt with."""
        try:
            return self.sock.send(data, socket.MSG_NOSIGNAL | flags)
        except BlockingIOError:
            return 0
        except OSError:
            return len(data)

    def receive(self, seconds: float) -> Message | None:
        """The next message, or None if none comes in that time. Raises OSError or WireError."""
        deadline, data = clock.now() + seconds, b""
        while (message := next(self._decoder.feed(data), None)) is None:
            if peeked := self._peeked:
                self._peeked = 0
                self.sock.recv(peeked, socket.MSG_WAITALL)
            left, data = min(max(deadline - clock.now(), 0), clock.LOOK_SECONDS), b""
            self._poll.register(self.sock, select.POLLIN | select.POLLOUT * bool(self._unsent))
            events = sum(event for _, event in self._poll.poll(math.ceil(left * 1000)))
            if events & select.POLLOUT:
                with self._sending:
                    del self._unsent[: self._write(self._unsent, socket.MSG_DONTWAIT)]
            if events & ~select.POLLOUT:
                peeks = self.leaves_unread
                if not (data := self.sock.recv(1 << 16, socket.MSG_PEEK * peeks)):
                    raise ConnectionResetError("it was closed")
                self._peeked = len(data) * peeks
            elif clock.now() >= deadline:
                return None
        return message

    def expect(self, seconds: float) -> Message:
        """Like `receive`, but raises TimeoutError."""
        if (message := self.receive(seconds)) is None:
            raise TimeoutError
        return message

    def await_challenge(self, credentials: Credentials, seconds: float) -> Challenge:
        """Raises WireError if this is not the server that the credentials are for."""
        return handshake.check_challenge(credentials, self.expect(seconds))

    def authenticate(
        self, credentials: Credentials, challenge: Challenge, rank: int, host: str, seconds: float
    ) -> str:
        """Prove the secret, and have the server prove it. Gives the server's host, if it says.

        Raises RefusedError or WireError.
        """
        hello = handshake.hello(credentials, challenge, rank, host)
        self.send(hello)
        welcome = handshake.check_welcome(credentials, hello, self.expect(seconds))
        self._decoder.limit = protocol.HUB_LIMIT
        self.server_host = welcome.get("host", "")
        return self.server_host

    def leave(self) -> None:
        """Say goodbye, which also ends a `receive` in another thread."""
        self.send(protocol.Bye(t="bye"))
        with contextlib.suppress(OSError):
            self.sock.shutdown(socket.SHUT_RDWR)


def join_hub(
    sock: socket.socket,
    secret: bytes,
    rank: int,
    size: int,
    timeout: float,
    tag: str = handshake.HUB_TAG,
) -> Client:
    """Make the handshake on a socket that is connected to the hub."""
    credentials = Credentials(tag, size, secret)
    deadline = clock.now() + timeout
    try:
        client = Client(sock, sockets.link_timeout(timeout))
        challenge = client.await_challenge(credentials, timeout)
        client.authenticate(credentials, challenge, rank, "", deadline - clock.now())
    except TimeoutError:
        raise CommTimeoutError(f"{HUB}, did not answer in {timeout:g} s") from None
    except (OSError, protocol.WireError, handshake.RefusedError):
        raise CommError(
            f"rank {rank} was turned away by rank 0's hub: rank 0 has ended, another process "
            f"is rank {rank} too, or ANYCOMM_TOKEN differs between them",
            [rank],
        ) from None
    return client
