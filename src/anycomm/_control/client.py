"""A rank's end of the protocol, for both the rendezvous and the hub."""

import contextlib
import math
import select
import socket
import threading
import time

from anycomm._control import handshake, protocol, sockets
from anycomm._control.handshake import Credentials
from anycomm._control.protocol import Challenge, Message, Outgoing
from anycomm._errors import CommError, CommTimeoutError

_LONGEST_POLL = 86400.0


class Client:
    """A connection to a server. Any thread may send; one thread at a time may receive."""

    def __init__(self, sock: socket.socket, link_timeout: float | None = None) -> None:
        self.sock = sock
        # Keeps frames whole. It is reentrant since a signal handler may send inside a send.
        self._sending = threading.RLock()
        # These two belong to the receiving thread.
        self._decoder = protocol.Decoder(protocol.HANDSHAKE_LIMIT)
        self._poll = select.poll()
        self._poll.register(sock, select.POLLIN)
        sock.setblocking(True)
        sockets.configure(sock, link_timeout)

    def send(self, message: Outgoing) -> None:
        """A lost connection is not raised here: `receive` reports it."""
        data = protocol.encode(message)
        with self._sending, contextlib.suppress(OSError):
            self.sock.sendall(data, socket.MSG_NOSIGNAL)

    def receive(self, seconds: float) -> Message | None:
        """The next message, or None if none comes in that time. Raises OSError or WireError."""
        deadline, data = time.monotonic() + seconds, b""
        while (message := next(self._decoder.feed(data), None)) is None:
            left, data = deadline - time.monotonic(), b""
            if self._poll.poll(math.ceil(min(max(left, 0), _LONGEST_POLL) * 1000)):
                if not (data := self.sock.recv(1 << 16)):
                    raise ConnectionResetError("the hub closed the connection")
            elif left <= _LONGEST_POLL:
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
    ) -> None:
        """Prove the secret, and have the server prove it. Raises RefusedError or WireError."""
        hello = handshake.hello(credentials, challenge, rank, host)
        self.send(hello)
        handshake.check_welcome(credentials, hello, self.expect(seconds))
        self._decoder.limit = protocol.HUB_LIMIT

    def leave(self) -> None:
        """Say goodbye, which also ends a `receive` in another thread."""
        self.send(protocol.Bye(t="bye"))
        with contextlib.suppress(OSError):
            self.sock.shutdown(socket.SHUT_RDWR)


def join_hub(sock: socket.socket, secret: bytes, rank: int, size: int, timeout: float) -> Client:
    """Make the handshake on a socket that is connected to the hub."""
    credentials = Credentials(handshake.HUB_TAG, size, secret)
    deadline = time.monotonic() + timeout
    try:
        client = Client(sock, sockets.link_timeout(timeout))
        challenge = client.await_challenge(credentials, timeout)
        client.authenticate(credentials, challenge, rank, "", deadline - time.monotonic())
    except TimeoutError:
        raise CommTimeoutError(f"rank 0's hub did not answer in {timeout:g} s", [0]) from None
    except (OSError, protocol.WireError, handshake.RefusedError):
        raise CommError(
            f"rank {rank} was turned away by rank 0's hub: rank 0 has ended, another process "
            f"is rank {rank} too, or ANYCOMM_TOKEN differs between them",
            [rank],
        ) from None
    return client
