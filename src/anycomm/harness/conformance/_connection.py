"""A rank's connection to the runner: requests, replies, and a side channel between ranks."""

import faulthandler
import json
import math
import os
import signal
import socket
import time
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import Any

import anycomm
from anycomm._launch.detect import detect
from anycomm.plugin import Backend, BackendInfo, Bootstrap, Device, register

VARIABLE = "ANYCOMM_REFEREE"  # holds the runner's endpoint
STARTUP_TIMEOUT = 300.0  # seconds for a process to start, or to import a framework from a cold disk
SHOW_STACKS = signal.SIGUSR1

Payload = dict[str, Any]


class PeerStoppedError(Exception):
    """A rank finished the case without publishing a value that this rank is waiting for."""


def is_secondary(error: BaseException) -> bool:
    """Whether an error only follows from what went wrong on another rank."""
    return isinstance(error, anycomm.RemoteError | anycomm.PeerLostError | PeerStoppedError)


def write(connection: Connection, message: Payload) -> None:
    connection.send_bytes(json.dumps(message).encode())


def read(connection: Connection) -> Payload:
    message: Payload = json.loads(connection.recv_bytes(1 << 26))
    return message


def _connect(endpoint: Payload) -> Connection:
    if "port" in endpoint:
        sock = socket.create_connection((endpoint["host"], endpoint["port"]))
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    else:
        sock = socket.socket(socket.AF_UNIX)
        sock.connect(f"\0{endpoint['name']}")
    connection = Connection(sock.detach())
    answer_challenge(connection, endpoint["key"].encode())
    deliver_challenge(connection, endpoint["key"].encode())
    return connection


def _endpoint_from_rank_0(known: Payload | None) -> Payload:
    """Share the runner's endpoint, which under a launcher only rank 0 knows.

    It travels through the bootstrap of a dummy backend, and so over the job's own rendezvous.
    """
    found: list[Payload] = []

    class Introduction(Backend):
        def __init__(self, rank: int, size: int, device: Device, bootstrap: Bootstrap) -> None:
            super().__init__(rank, size, device, bootstrap)
            if found:
                return
            endpoint = known
            if known and not bootstrap.one_host:
                with _connect(known) as connection:
                    write(connection, {"listen": bootstrap.address})
                    endpoint = read(connection)
            found.append(json.loads(bootstrap.all_gather(json.dumps(endpoint).encode())[0]))

        def post(self, *_: object) -> None:
            raise RuntimeError("this channel carries no data")

    register(BackendInfo("check-introduction", 1, lambda: Introduction))
    anycomm.init("check-introduction", timeout=STARTUP_TIMEOUT).close()
    return found[0]


class RunnerConnection:
    """With `introduce`, the ranks come from a launcher and get the endpoint from rank 0."""

    def __init__(self, *, introduce: bool = False) -> None:
        launch = detect()
        self.rank, self.size = launch.rank, launch.size
        endpoint = json.loads(os.environ.pop(VARIABLE, "null"))
        self._connection = _connect(_endpoint_from_rank_0(endpoint) if introduce else endpoint)
        faulthandler.register(SHOW_STACKS, 2)
        write(self._connection, {"rank": self.rank, "size": self.size, "pid": os.getpid()})
        self._hang_timeout = STARTUP_TIMEOUT
        self._published: dict[str, dict[int, Any]] = {}
        self._finished: set[int] = set()
        self._gathers = 0
        if not faulthandler.is_enabled():
            faulthandler.enable(2, all_threads=False)

    def next_request(self) -> Payload | None:
        """Wait for the runner's next request. None means that the run is over."""
        try:
            while "request" not in (message := read(self._connection)):
                pass
        except (EOFError, OSError):
            os._exit(1)  # the runner is gone, and a library's clean-up might hang
        self._published.clear()
        self._finished.clear()
        self._gathers = 0
        self._hang_timeout = message["hang_timeout"]
        self._set_alarm(self._hang_timeout)
        request: Payload | None = message["request"]
        return request

    def reply(self, value: Any) -> None:
        signal.alarm(0)
        self._write({"reply": value})

    def die(self) -> None:
        """Be killed, in place of a reply. The runner waits for the other ranks' replies."""
        self._write({"reply": {}, "dying": True})
        os.kill(os.getpid(), signal.SIGKILL)

    def report_step(self, step: str, hang_timeout: float | None = None) -> None:
        """Tell the runner what this rank does next, which may take `hang_timeout` seconds."""
        hang_timeout = max(hang_timeout or 0, self._hang_timeout)
        self._set_alarm(hang_timeout)
        self._write({"step": step, "hang_timeout": hang_timeout})

    def publish(self, topic: str, value: Any = None) -> None:
        """Send a value to every rank that is still in the case, through the runner."""
        self._write({"publish": topic, "value": value})

    def wait_for(self, topic: str, ranks: list[int], seconds: float = math.inf) -> dict[int, Any]:
        """The values that `ranks` published on `topic`, once all have or `seconds` have passed."""
        published = self._published.setdefault(topic, {})
        deadline = time.monotonic() + seconds
        while missing := set(ranks) - set(published):
            if missing & self._finished:
                raise PeerStoppedError(f"rank {min(missing & self._finished)} left the case")
            if seconds == math.inf:
                # Other ranks may be busy for long. If the runner exits, the read fails.
                signal.alarm(0)
            elif not self._connection.poll(max(0, deadline - time.monotonic())):
                break
            try:
                message = read(self._connection)
            except (EOFError, OSError):
                os._exit(1)
            if "finished" in message:
                self._finished.add(message["finished"])
            else:
                self._published.setdefault(message["publish"], {})[message["rank"]] = message[
                    "value"
                ]
        self._set_alarm(self._hang_timeout)
        return {rank: published[rank] for rank in ranks if rank in published}

    def gather(self, value: Any = None) -> list[Any]:
        """All-gather `value` through the runner, without using any backend. Also a barrier."""
        self._gathers += 1
        self.publish(f"#{self._gathers}", value)
        return list(self.wait_for(f"#{self._gathers}", list(range(self.size))).values())

    def _write(self, message: Payload) -> None:
        try:
            write(self._connection, message)
        except OSError:
            os._exit(1)

    def _set_alarm(self, hang_timeout: float) -> None:
        # A hung rank kills itself with SIGALRM: the runner can't kill a rank on another host, and
        # the signal's default action needs no GIL.
        signal.alarm(math.ceil(min(2 * hang_timeout + 5, 1e9)))
