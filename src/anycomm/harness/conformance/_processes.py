"""The runner's rank processes: starts them, sends them requests, and detects hangs and crashes."""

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

from anycomm._control import network
from anycomm._launch import spawn
from anycomm.harness.conformance._connection import (
    SHOW_STACKS,
    STARTUP_TIMEOUT,
    VARIABLE,
    Payload,
    read,
    write,
)


class RanksLostError(Exception):
    """The ranks hung or died, and accept no more requests."""

    def __init__(self, message: str, replies: dict[int, Any], step: str) -> None:
        super().__init__(message)
        self.replies = replies
        """The replies that had arrived, by rank."""
        self.step = step
        """The last step reported by the first rank that had not replied."""


class _Job(Protocol):
    def poll(self) -> int | None: ...
    def kill(self) -> None: ...


def hang_timeout_for(timeout: float) -> float:
    """Seconds of silence that count as a hang: longer than `timeout`, so that it raises first."""
    return timeout * 1.25 + 2


class Processes:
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
        self.size, self.mpi, self._joined = size, mpi, joined
        self._dying: set[int] = set()
        self._key = secrets.token_hex(16)
        self._events: queue.SimpleQueue[tuple[int, Payload | None]] = queue.SimpleQueue()
        self._connections: dict[int, Connection] = {}
        self._pids: dict[int, int] = {}
        self._listeners: list[socket.socket] = []
        self._steps = ["starting"] * size
        self._deadlines = [time.monotonic() + STARTUP_TIMEOUT] * size
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed in `kill`)
        self._log_start = 0
        name = f"anycomm-runner-{secrets.token_hex(8)}"
        self._listen(socket.AF_UNIX, f"\0{name}")
        env = {**os.environ, **(env or {}), VARIABLE: json.dumps({"name": name, "key": self._key})}
        self._job: _Job
        if joined:  # MPICH hands a rank its connection as an open descriptor
            self._job = subprocess.Popen(argv, env=env, close_fds=False)
        else:
            self._job = spawn.start(
                list(argv), size, mpi=mpi, env=env, stdout=self._log, stderr=self._log
            )

    def request(self, request: Payload, hang_timeout: float) -> list[Any]:
        """Send `request` to every rank, and return the replies in rank order.

        Raises `RanksLostError` if a rank dies, or if all are silent for `hang_timeout` seconds. A
        rank may extend that time when it reports a step.
        """
        replies: dict[int, Any] = {}
        while len(self._connections) < self.size:
            self._next_event(replies)
        self._log_start = os.fstat(self._log.fileno()).st_size
        self._deadlines = [time.monotonic() + hang_timeout] * self.size
        self._steps = ["the start of the case"] * self.size
        self._send_to_all({"request": request, "hang_timeout": hang_timeout})
        while len(replies) < self.size:
            rank, message = self._next_event(replies)
            if "reply" in message:
                replies[rank] = message["reply"]
                if "dying" in message:
                    self._dying.add(rank)
                self._deadlines[rank] = time.monotonic() + hang_timeout
                self._send_to_all({"finished": rank}, skip=replies)
            else:
                self._send_to_all({**message, "rank": rank}, skip=replies)
        return [replies[rank] for rank in range(self.size)]

    def printed(self) -> str:
        """What the ranks have printed since the latest request, as the end of a report."""
        end = os.fstat(self._log.fileno()).st_size
        output = os.pread(self._log.fileno(), min(end - self._log_start, 9000), self._log_start)
        text = output.replace(b"\0", b"").decode(errors="replace").strip()
        return text and f"\nThe ranks printed:\n{text}"

    def shutdown(self) -> None:
        """Ask the ranks to exit, and kill those that don't."""
        self._send_to_all({"request": None, "hang_timeout": 30})
        self._wait(30)
        self.kill()

    def kill(self) -> None:
        if self._job.poll() is None:
            self._job.kill()
            self._wait(30)
        for listener in self._listeners:
            with contextlib.suppress(OSError):
                listener.shutdown(socket.SHUT_RDWR)  # closing alone doesn't wake `accept`
            listener.close()
        self._disconnect()
        self._log.close()

    def _disconnect(self) -> None:
        for connection in self._connections.values():
            sock = socket.socket(fileno=os.dup(connection.fileno()))
            with sock, contextlib.suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)

    def _wait(self, seconds: float) -> int | None:
        deadline = time.monotonic() + seconds
        while (status := self._job.poll()) is None and time.monotonic() < deadline:
            time.sleep(0.01)
        return status

    def _send_to_all(self, message: Payload, skip: Any = ()) -> None:
        for rank, connection in list(self._connections.items()):
            if rank not in skip:
                # The connection's reader thread reports a dead rank.
                with contextlib.suppress(OSError):
                    write(connection, message)

    def _next_event(self, replies: dict[int, Any]) -> tuple[int, Payload]:
        while True:
            try:
                rank, message = self._events.get(timeout=0.1)
            except queue.Empty:
                # Once `poll` has seen a death, it gives the other ranks only a little time.
                if not self._dying and self._job.poll() is not None:
                    raise self._lost_error("crashed: the ranks ended", replies) from None
                if time.monotonic() > max(self._deadlines):
                    busy = (rank for rank in range(self.size) if rank not in replies)
                    steps = "; ".join(f"rank {rank} in {self._steps[rank]}" for rank in busy)
                    raise self._lost_error(f"hung: {steps}", replies, crashed=False) from None
                continue
            if message is None and rank in self._dying:
                continue
            if message is None:
                raise self._lost_error(f"crashed: rank {rank} died in {self._steps[rank]}", replies)
            if "hello" in message:
                self._connections[rank] = message["hello"]
            return rank, message

    def _lost_error(
        self, what: str, replies: dict[int, Any], crashed: bool = True
    ) -> RanksLostError:
        status = None if self._dying else self._wait(0.2 * crashed)
        if not crashed:
            self._show_stacks(replies)
        elif status is None and not (self._joined or self._dying):
            self._disconnect()  # the surviving ranks then exit, which gives the job an exit status
            status = self._wait(3)
        if status:
            number = -status if status < 0 else status - 128
            named = f", {signal.Signals(number).name}" if 0 < number < 32 else ""
            what += f" (exit status {status}{named})"
        what += self.printed()
        self.kill()
        busy = (step for rank, step in enumerate(self._steps) if rank not in replies)
        return RanksLostError(what, replies, next(busy, ""))

    def _show_stacks(self, replies: dict[int, Any]) -> None:
        """One rank at a time, or their lines would mix. A launcher's may be on other hosts."""
        busy = [pid for rank, pid in sorted(self._pids.items()) if rank not in replies]
        for pid in () if self._joined else busy[:3]:
            with contextlib.suppress(OSError):
                os.kill(pid, SHOW_STACKS)
                time.sleep(0.1)

    def _listen(self, family: socket.AddressFamily, address: Any) -> socket.socket:
        listener = socket.socket(family)
        listener.bind(address)
        listener.listen(network.BACKLOG)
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
            self._pids[rank] = first["pid"]
            self._steps[rank] = "starting, and waiting for the other ranks"
            self._events.put((rank, {"hello": connection}))
            while True:
                message = read(connection)
                if "step" in message:
                    self._steps[rank] = message["step"]
                    self._deadlines[rank] = time.monotonic() + message["hang_timeout"]
                else:
                    self._events.put((rank, message))
        if rank is not None:
            self._events.put((rank, None))
