"""A rank's connection to its referee: orders in, replies out, and a side channel between ranks."""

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

VARIABLE = "ANYCOMM_REFEREE"
STARTUP = 300.0  # seconds for a process to start, or to import a framework from a cold disk

Message = dict[str, Any]


class PeerStoppedError(Exception):
    """A rank ended its part of the case while this one still expected to hear from it."""


def is_echo(error: BaseException) -> bool:
    """Whether an error only follows from what went wrong on another rank."""
    return isinstance(error, anycomm.RemoteError | anycomm.PeerLostError | PeerStoppedError)


def write(connection: Connection, message: Message) -> None:
    connection.send_bytes(json.dumps(message).encode())


def read(connection: Connection) -> Message:
    message: Message = json.loads(connection.recv_bytes(1 << 26))
    return message


def _connect(endpoint: Message) -> Connection:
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


def _endpoint_from_rank_0(known: Message | None) -> Message:
    """Under a launcher only rank 0 knows the referee. The job's own rendezvous tells the rest."""
    found: list[Message] = []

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
    anycomm.init("check-introduction", timeout=STARTUP).close()
    return found[0]


class Link:
    def __init__(self, *, introduce: bool = False) -> None:
        launch = detect()
        self.rank, self.size = launch.rank, launch.size
        endpoint = json.loads(os.environ.pop(VARIABLE, "null"))
        self._connection = _connect(_endpoint_from_rank_0(endpoint) if introduce else endpoint)
        write(self._connection, {"rank": self.rank, "size": self.size})
        self._patience = STARTUP
        self._told: dict[str, dict[int, Any]] = {}
        self._finished: set[int] = set()
        self._gathers = 0
        if not faulthandler.is_enabled():
            faulthandler.enable(2, all_threads=False)

    def order(self) -> Message | None:
        """The next thing to do, or None when the run is over."""
        try:
            while "order" not in (message := read(self._connection)):
                pass
        except (EOFError, OSError):
            os._exit(1)  # the referee has given up, and a library's clean-up might wait for ever
        self._told.clear()
        self._finished.clear()
        self._gathers = 0
        self._patience = message["patience"]
        self._arm(self._patience)
        order: Message | None = message["order"]
        return order

    def reply(self, value: Any) -> None:
        signal.alarm(0)
        self._write({"reply": value})

    def note(self, doing: str, patience: float | None = None) -> None:
        """Say what this rank does next, which may take `patience` seconds."""
        patience = max(patience or 0, self._patience)
        self._arm(patience)
        self._write({"note": doing, "patience": patience})

    def tell(self, topic: str, value: Any = None) -> None:
        self._write({"tell": topic, "value": value})

    def hear(self, topic: str, ranks: list[int], seconds: float = math.inf) -> dict[int, Any]:
        """What those ranks have told on a topic, once all have or the time is up."""
        told = self._told.setdefault(topic, {})
        deadline = time.monotonic() + seconds
        while missing := set(ranks) - set(told):
            if missing & self._finished:
                raise PeerStoppedError(f"rank {min(missing & self._finished)} left the case")
            if seconds == math.inf:
                signal.alarm(0)  # others may be busy for long, and the referee's exit ends the wait
            elif not self._connection.poll(max(0, deadline - time.monotonic())):
                break
            try:
                message = read(self._connection)
            except (EOFError, OSError):
                os._exit(1)
            if "finished" in message:
                self._finished.add(message["finished"])
            else:
                self._told.setdefault(message["tell"], {})[message["rank"]] = message["value"]
        self._arm(self._patience)
        return {rank: told[rank] for rank in ranks if rank in told}

    def gather(self, value: Any = None) -> list[Any]:
        """Every rank's value, without touching any backend."""
        self._gathers += 1
        self.tell(f"#{self._gathers}", value)
        return list(self.hear(f"#{self._gathers}", list(range(self.size))).values())

    def _write(self, message: Message) -> None:
        try:
            write(self._connection, message)
        except OSError:
            os._exit(1)

    def _arm(self, patience: float) -> None:
        # The referee can't end a rank on another host, and an alarm needs no GIL.
        signal.alarm(math.ceil(min(2 * patience + 5, 1e9)))
