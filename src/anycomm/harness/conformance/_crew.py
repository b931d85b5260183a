"""The referee's hold on a set of ranks: gives them an order, and notices if they hang or die."""

import contextlib
import json
import os
import queue
import secrets
import signal
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import Any, Protocol

from anycomm._launch import spawn
from anycomm.harness.conformance._link import STARTUP, VARIABLE, Message, read, write


class LostError(Exception):
    """The ranks hung or died, and take no more orders."""

    def __init__(self, message: str, replies: dict[int, Any], place: str) -> None:
        super().__init__(message)
        self.replies = replies
        """Those that had arrived, by rank."""
        self.place = place
        """The last note of the first rank that had not replied."""


class _Processes(Protocol):
    def poll(self) -> int | None: ...
    def kill(self) -> None: ...


def patience_for(timeout: float) -> float:
    """How long ranks may be silent: long enough for their own deadline to speak first."""
    return timeout * 1.25 + 2


class Crew:
    """Runs `argv` on `size` new ranks or, if `joined`, as rank 0 of a launcher's job."""

    def __init__(
        self,
        argv: Sequence[str],
        size: int,
        *,
        mpi: bool = False,
        joined: bool = False,
        env: Mapping[str, str] | None = None,
    ) -> None:
        self.size, self._joined = size, joined
        self._key = secrets.token_hex(16)
        self._events: queue.SimpleQueue[tuple[int, Message | None]] = queue.SimpleQueue()
        self._connections: dict[int, Connection] = {}
        self._listeners: list[socket.socket] = []
        self._doing = ["starting"] * size
        self._due = [time.monotonic() + STARTUP] * size
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed in `end`)
        self._log_start = 0
        name = f"anycomm-referee-{secrets.token_hex(8)}"
        self._listen(socket.AF_UNIX, f"\0{name}")
        env = {**os.environ, **(env or {}), VARIABLE: json.dumps({"name": name, "key": self._key})}
        self._processes: _Processes
        if joined:  # MPICH hands a rank its connection as an open descriptor
            self._processes = subprocess.Popen(argv, env=env, close_fds=False)
        else:
            self._processes = spawn.start(
                list(argv), size, mpi=mpi, env=env, stdout=self._log, stderr=self._log
            )

    def ask(self, order: Message, patience: float) -> list[Any]:
        """Each rank's reply. A rank may be silent for `patience` seconds, or as its notes say."""
        replies: dict[int, Any] = {}
        while len(self._connections) < self.size:
            self._next(replies)
        self._log_start = os.fstat(self._log.fileno()).st_size
        self._due = [time.monotonic() + patience] * self.size
        self._doing = ["the start of the case"] * self.size
        self._to_all({"order": order, "patience": patience})
        while len(replies) < self.size:
            rank, message = self._next(replies)
            if "reply" in message:
                replies[rank] = message["reply"]
                self._due[rank] = time.monotonic() + patience
                self._to_all({"finished": rank}, but=replies)
            else:
                self._to_all({**message, "rank": rank}, but=replies)
        return [replies[rank] for rank in range(self.size)]

    def dismiss(self) -> None:
        """Let the ranks end in their own way."""
        self._to_all({"order": None, "patience": 30})
        self._wait(30)
        self.end()

    def end(self) -> None:
        if self._processes.poll() is None:
            self._processes.kill()
            self._wait(30)
        for listener in self._listeners:
            with contextlib.suppress(OSError):
                listener.shutdown(socket.SHUT_RDWR)  # closing alone doesn't wake `accept`
            listener.close()
        self._hang_up()
        self._log.close()

    def _hang_up(self) -> None:
        for connection in self._connections.values():
            sock = socket.socket(fileno=os.dup(connection.fileno()))
            with sock, contextlib.suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)

    def _wait(self, seconds: float) -> int | None:
        deadline = time.monotonic() + seconds
        while (status := self._processes.poll()) is None and time.monotonic() < deadline:
            time.sleep(0.01)
        return status

    def _to_all(self, message: Message, but: Any = ()) -> None:
        for rank, connection in list(self._connections.items()):
            if rank not in but:
                with contextlib.suppress(OSError):  # its reader reports the death
                    write(connection, message)

    def _next(self, replies: dict[int, Any]) -> tuple[int, Message]:
        while True:
            try:
                rank, message = self._events.get(timeout=0.1)
            except queue.Empty:
                if self._processes.poll() is not None:
                    raise self._lost("crashed: the ranks ended", replies) from None
                if time.monotonic() > max(self._due):
                    busy = (rank for rank in range(self.size) if rank not in replies)
                    places = "; ".join(f"rank {rank} in {self._doing[rank]}" for rank in busy)
                    raise self._lost(f"hung: {places}", replies, crashed=False) from None
                continue
            if message is None:
                raise self._lost(f"crashed: rank {rank} died in {self._doing[rank]}", replies)
            if "hello" in message:
                self._connections[rank] = message["hello"]
            return rank, message

    def _lost(self, what: str, replies: dict[int, Any], crashed: bool = True) -> LostError:
        status = self._wait(0.2 * crashed)
        if crashed and status is None and not self._joined:
            self._hang_up()  # ends the survivors, so that the job has a status
            status = self._wait(3)
        if status:
            number = -status if status < 0 else status - 128
            named = f", {signal.Signals(number).name}" if 0 < number < 32 else ""
            what += f" (exit status {status}{named})"
        end = os.fstat(self._log.fileno()).st_size
        output = os.pread(self._log.fileno(), min(end - self._log_start, 6000), self._log_start)
        if text := output.replace(b"\0", b"").decode(errors="replace").strip():
            what += f"\nThe ranks printed:\n{text}"
        self.end()
        busy = (doing for rank, doing in enumerate(self._doing) if rank not in replies)
        return LostError(what, replies, next(busy, ""))

    def _listen(self, family: socket.AddressFamily, address: Any) -> socket.socket:
        listener = socket.socket(family)
        listener.bind(address)
        listener.listen(socket.SOMAXCONN)
        self._listeners.append(listener)

        def accept() -> None:
            with contextlib.suppress(OSError):
                while True:
                    sock = listener.accept()[0]
                    if family != socket.AF_UNIX:
                        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    connection = Connection(sock.detach())
                    threading.Thread(target=self._serve, args=(connection,), daemon=True).start()

        threading.Thread(target=accept, daemon=True).start()
        return listener

    def _serve(self, connection: Connection) -> None:
        rank = None
        # Connection answers a wrong challenge with an AssertionError.
        with contextlib.suppress(EOFError, OSError, AuthenticationError, AssertionError):
            deliver_challenge(connection, self._key.encode())
            answer_challenge(connection, self._key.encode())
            first = read(connection)
            if host := first.get("listen"):
                family = socket.AF_INET6 if ":" in host else socket.AF_INET
                port = self._listen(family, (host, 0)).getsockname()[1]
                write(connection, {"host": host, "port": port, "key": self._key})
                return
            rank = first["rank"]
            self._doing[rank] = "starting, and waiting for the other ranks"
            self._events.put((rank, {"hello": connection}))
            while True:
                message = read(connection)
                if "note" in message:
                    self._doing[rank] = message["note"]
                    self._due[rank] = time.monotonic() + message["patience"]
                else:
                    self._events.put((rank, message))
        if rank is not None:
            self._events.put((rank, None))
