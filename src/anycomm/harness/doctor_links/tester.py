"""The child process that loads the backend and tests one pair at a time, and a handle on it.

A library that hangs or crashes on a bad link takes only this process with it.
"""

import contextlib
import ctypes
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
from collections import defaultdict
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from typing import Any

import anycomm
from anycomm._control import protocol
from anycomm._control.protocol import Message, Outgoing
from anycomm._core import clock
from anycomm._launch.detect import detect
from anycomm.harness.doctor_links.measure import measure
from anycomm.harness.doctor_links.messages import Done, Relay, Test
from anycomm.harness.doctor_links.settings import Settings
from anycomm.plugin import Adoption
from anycomm.plugin._registry import registry

_FIRST_SECONDS, _AGAIN_SECONDS = 0.15, 0.4  # spent on each direction
_MOST_ERROR = 400
_PR_SET_PDEATHSIG = 1
# These errors' own texts number the ranks within the pair, which would mislead.
_IN_SHORT: dict[type, str] = {
    anycomm.CommTimeoutError: "timed out",
    anycomm.PeerLostError: "lost contact",
    anycomm.RemoteError: "failed",
}


class Tester:
    """Any thread may `tell`; one at a time may `ask`. The process ends with the thread that
    made it."""

    def __init__(self, settings: Settings) -> None:
        self._pipe, theirs = Pipe()
        self._sending = threading.Lock()
        self.ended = False
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed in `stop`)
        with theirs:
            os.set_inheritable(theirs.fileno(), True)
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                close_fds=False,  # MPICH hands a rank its connection as an open descriptor
            )
        self.tell(settings._asdict())

    def tell(self, message: Outgoing) -> None:
        with self._sending, contextlib.suppress(OSError):  # `ask` notices that it has ended
            self._pipe.send(message)

    def ask(self, order: Outgoing, seconds: float, relay: Callable[[Outgoing], None]) -> Done:
        """If the answer is `spent`, the process has ended, or was killed for taking too long."""
        self.tell(order)
        deadline = clock.now() + seconds
        try:
            while clock.now() < deadline:
                if self._pipe.poll(clock.LOOK_SECONDS):
                    if (message := self._pipe.recv())["t"] == "done":
                        return protocol.parse(message, Done)
                    relay(message)
            error = f"the library hung for {seconds:g} s"
        except (EOFError, OSError):
            error = self._last_words()
        self._process.kill()
        self.ended = True
        return Done(t="done", id=str(order["id"]), value=None, error=error, spent=True)

    def _last_words(self) -> str:
        status = self._process.wait()
        how = signal.strsignal(-status) if status < 0 else f"status {status}"
        length = os.fstat(self._log.fileno()).st_size
        tail = os.pread(self._log.fileno(), 4096, max(length - 4096, 0)).decode(errors="replace")
        lines = tail.strip().split("\n")
        line = next((line for line in reversed(lines) if "Error" in line), lines[-1])[:_MOST_ERROR]
        return f"the library's process ended ({how})" + (f": {line}" if line else "")

    def stop(self, seconds: float) -> None:
        """It gets that long to end in good order, which MPI does on all ranks together."""
        self.tell({"t": "stop"})
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(seconds)
        finally:
            self._process.kill()  # not awaited: it may be stuck in a driver
            self.ended = True
            self._log.close()


class _Child:
    def __init__(self, pipe: Connection) -> None:
        self._pipe, self._backend = pipe, ""
        self._settings = Settings(**pipe.recv())
        self._orders: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._relayed: dict[str, queue.SimpleQueue[str]] = defaultdict(queue.SimpleQueue)

    def serve(self) -> None:
        threading.Thread(target=self._read, daemon=True).start()
        while (order := self._orders.get())["t"] != "stop":
            value, text = None, ""
            try:
                value = self._obey(order)
            except Exception as error:
                cause = error.__cause__ or error
                text = f"{type(cause).__name__}: {cause}".partition("\n")[0][:_MOST_ERROR]
                if order["t"] == "test":
                    text = _IN_SHORT.get(type(error), text)
            self._pipe.send(Done(t="done", id=order["id"], value=value, error=text, spent=False))

    def _read(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                if (message := self._pipe.recv())["t"] == "relay":
                    self._relayed[message["id"]].put(message["data"])
                else:
                    self._orders.put(message)
        self._orders.put({"t": "stop"})

    def _obey(self, order: Message) -> Any:
        if order["t"] == "locate":
            broadcast = registry().hook.anycomm_rendezvous(launch=detect(timeout=None))
            record = bytes.fromhex(order["record"]) or None
            return broadcast and broadcast("anycomm/links", record, self._settings.timeout).hex()
        if order["t"] == "load":
            self._backend = order["backend"]
            # With its device, whose first use may take longer than a test is given.
            alone = Adoption(0, 1, self._backend, self._settings.device, lambda data: [data])
            anycomm.adopt(alone, timeout=self._settings.timeout).close()
            return None
        return self._test(protocol.parse(order, Test))

    def _test(self, test: Test) -> list[float]:
        patience, relayed = self._settings.patience, self._relayed[test["id"]]

        def all_gather(data: bytes) -> list[bytes]:
            self._pipe.send(Relay(t="relay", id=test["id"], peer=test["peer"], data=data.hex()))
            theirs = bytes.fromhex(relayed.get(timeout=2 * patience))
            return [_at(test["address"], theirs), data] if test["side"] else [data, theirs]

        pair = Adoption(test["side"], 2, self._backend, self._settings.device, all_gather)
        with anycomm.adopt(pair, timeout=patience) as comm:
            reading, starved = measure(comm, _AGAIN_SECONDS if test["again"] else _FIRST_SECONDS)
        return [*reading, starved]


def _at(address: str, row: bytes) -> bytes:
    """An address record names its host, and the name may not resolve: give the known address."""
    try:
        message = next(protocol.Decoder(len(row)).feed(row), {})
        record = protocol.parse(message, protocol.AddressRecord)
    except protocol.WireError:
        return row
    return protocol.encode({**record, "host_name": address or record["host_name"]})


if __name__ == "__main__":
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    _Child(Connection(int(sys.argv[1]))).serve()
