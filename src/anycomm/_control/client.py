"""A rank's end of the control connection, and rank 0's hold on the hub's process."""

import contextlib
import math
import os
import select
import socket
import subprocess
import sys
import threading
import time
from collections import deque

from anycomm._control import protocol
from anycomm._errors import CommError, CommTimeoutError

# Loads the hub's modules without the package's __init__, which would import NumPy.
_BOOT = """\
import sys
package = sys.modules["anycomm"] = type(sys)("anycomm")
package.__path__ = [sys.argv[1]]
from anycomm._control.hub_server import main
main(int(sys.argv[2]), int(sys.argv[3]), float(sys.argv[4]))
"""


class HubProcess:
    def __init__(self, secret: bytes, size: int, timeout: float) -> None:
        self._lifeline, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        package = os.path.dirname(os.path.dirname(__file__))
        arguments = [package, theirs.fileno(), size, protocol.link_patience(timeout)]
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", _BOOT, *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the ranks; it ends when they have
            )
        self._lifeline.send(b"s" + secret)

    def add_listener(self, listener: socket.socket) -> None:
        socket.send_fds(self._lifeline, [b"l"], [listener.fileno()])

    def let_go(self) -> None:
        """From now on it ends when its last rank has gone."""
        self._lifeline.close()


class Control:
    def __init__(self, sock: socket.socket, timeout: float) -> None:
        self.sock = sock
        self._decoder = protocol.Decoder(protocol.HANDSHAKE_LIMIT)
        self._received: deque[protocol.Message] = deque()
        self._sending = threading.RLock()
        self._poll = select.poll()
        self._poll.register(sock, select.POLLIN)
        sock.setblocking(True)
        protocol.watch_link(sock, protocol.link_patience(timeout))

    def join(self, secret: bytes, rank: int, timeout: float) -> None:
        """Prove the secret to the hub, and have the hub prove it too."""
        deadline = time.monotonic() + timeout

        def expect() -> protocol.Message:
            while (message := self.receive(min(deadline - time.monotonic(), 1.0))) is None:
                if time.monotonic() >= deadline:
                    raise CommTimeoutError(f"rank 0's hub did not answer in {timeout:g} s", [0])
            return message

        nonce = os.urandom(16).hex()
        try:
            proof = protocol.proof(secret, rank, expect().get("nonce"))
            self._decoder.limit = protocol.RANK_LIMIT  # news may follow the welcome at once
            self.send({"t": "hello", "rank": rank, "nonce": nonce, "proof": proof})
            trusted = protocol.proves(expect().get("proof"), secret, "hub", nonce)
        except (ConnectionError, protocol.WireError):
            trusted = False
        if not trusted:
            raise CommError(
                f"rank {rank} was turned away by rank 0's hub: rank 0 has ended, another process "
                f"is rank {rank} too, or ANYCOMM_TOKEN differs between them",
                [rank],
            )
        self._decoder.limit = protocol.HUB_LIMIT

    def send(self, message: protocol.Message) -> None:
        """Never raises: `receive` reports a lost connection."""
        data = protocol.encode(message)
        with self._sending, contextlib.suppress(OSError):
            self.sock.sendall(data, socket.MSG_NOSIGNAL)

    def receive(self, seconds: float) -> protocol.Message | None:
        """The next message, if one is whole within about that time. One thread calls this."""
        if not self._received and self._poll.poll(math.ceil(max(seconds, 0) * 1000)):
            data = self.sock.recv(1 << 16)
            if not data:
                raise ConnectionResetError("the hub closed the connection")
            self._received.extend(self._decoder.feed(data))
        return self._received.popleft() if self._received else None

    def leave(self) -> None:
        """Say goodbye, which also ends a `receive` in another thread."""
        self.send({"t": "bye"})
        with contextlib.suppress(OSError):
            self.sock.shutdown(socket.SHUT_RDWR)
