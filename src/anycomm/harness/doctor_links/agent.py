"""A rank's part in the run: it answers the coordinator, and has its tester do the work."""

import os
import queue
import socket
import threading

from anycomm._control import interfaces, meeting, network, protocol, sockets
from anycomm._control.client import Client
from anycomm._control.handshake import Credentials, RefusedError
from anycomm._control.meeting import Deadline
from anycomm._control.protocol import Message, Outgoing
from anycomm._control.rendezvous_client import ServerAddress, find_server
from anycomm._core import clock
from anycomm._errors import CommError
from anycomm._launch import mpi_launchers
from anycomm.harness.doctor_links import messages
from anycomm.harness.doctor_links.messages import BEAT_SECONDS, Done
from anycomm.harness.doctor_links.report import Host, Loss
from anycomm.harness.doctor_links.settings import Settings
from anycomm.harness.doctor_links.tester import Tester
from anycomm.plugin import Launch
from anycomm.plugin._registry import registry

_STOP_SECONDS = 2.0


class Terminated(BaseException):
    """This process got SIGTERM, which is how launchers end a job."""


class Agent:
    def __init__(self, launch: Launch, settings: Settings) -> None:
        self._launch, self._settings = launch, settings
        self.standbys: list[tuple[int, str, str]] = []
        self.hosts: list[Host] = []
        """All that took part, if this rank is a standby."""
        # The working thread replaces the tester, and sends on whichever connection is current.
        self._tester = Tester(settings)
        self._client: Client | None = None
        self._load: Message | None = None  # the latest; for the working thread only
        self._orders: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._closing = False
        threading.Thread(target=self._work, name="anycomm-links", daemon=True).start()

    def broadcast(self, record: bytes) -> bytes | None:
        """Rank 0's record, by way of the launcher. None if that offers no way."""
        order = messages.Locate(t="locate", id="", record=record.hex())
        done = self._tester.ask(order, self._settings.timeout + self._settings.patience, self._send)
        if done["error"]:
            raise CommError(f"the hosts can't meet: {done['error']}")
        return bytes.fromhex(done["value"]) if isinstance(done["value"], str) else None

    def attend(self, place: ServerAddress, credentials: Credentials, seconds: float) -> int | Loss:
        """Obey the coordinator, who gets that long to be found. Gives the job's exit status."""
        rank, patience = self._launch.rank, self._settings.patience
        try:
            client, challenge = find_server(place, credentials, rank, Deadline(seconds))
        except CommError as error:
            return Loss("absent", str(error))
        try:
            client.authenticate(credentials, challenge, rank, meeting.this_host(), patience)
            sockets.configure(client.sock, sockets.link_timeout(patience))
            self._client = client
            return self._obey(client)
        except RefusedError as error:
            raise CommError(f"rank 0 turned this process away as {error}") from None
        except Terminated:
            client.send(messages.Leaving(t="leaving", why="terminated"))
            raise
        except ConnectionError:
            return Loss("dead", "the coordinating rank died")
        except (OSError, protocol.WireError):
            return Loss("unreachable", f"cut off from {socket.gethostname()}")
        finally:
            client.sock.close()

    def _obey(self, client: Client) -> int | Loss:
        local = client.sock.family == socket.AF_UNIX
        arrival = messages.Arrival(
            t="arrival",
            name=socket.gethostname(),
            node=os.environ.get("SLURMD_NODENAME", ""),
            address="" if local else interfaces.outward_address(client.sock),
            ranks_here=self._launch.local_size or 0,
            backends=self._settings.backends,
        )
        coordinator = "" if local else network.plain(client.sock.getpeername()[0])
        client.send(arrival)
        heard = spoke = clock.now()
        while clock.now() - heard < self._settings.silence:
            if clock.now() - spoke > BEAT_SECONDS:
                spoke = clock.now()
                client.send(messages.Beat(t="beat"))
            if (message := client.receive(BEAT_SECONDS / 2)) is None:
                continue
            heard = clock.now()
            match message["t"]:
                case "end":
                    return protocol.parse(message, messages.End)["status"]
                case "standbys":
                    told = protocol.parse(message, messages.Standbys)
                    self.standbys = told["places"]
                    self.hosts = [Host(*host) for host in told["hosts"]]
                case "relay":
                    self._tester.tell(protocol.parse(message, messages.Relay))
                case "load":
                    self._orders.put({**protocol.parse(message, messages.Load)})
                case "test":
                    test = protocol.parse(message, messages.Test)
                    self._orders.put({**test, "address": test["address"] or coordinator})
        client.send(messages.Leaving(t="leaving", why="unreachable"))
        return Loss("hung", f"silent for {self._settings.silence:g} s")

    def _send(self, message: Outgoing) -> None:
        if self._client:
            self._client.send(message)

    def _work(self) -> None:
        while True:
            order = self._orders.get()
            self._send(self._test(order) if order["t"] == "test" else self._prepare(order))

    def _prepare(self, load: Message) -> Done:
        if not load["needed"]:
            self._tester.stop(self._settings.patience)
            return Done(t="done", id=load["id"], value=None, error="", spent=True)
        previous, self._load = self._load, load
        # A tester that started MPI to find rank 0 can't be killed without ending the job.
        in_mpi = previous is None and self._launch.launcher in mpi_launchers.NAMES
        if (in_mpi or self._tester.ended) and not self._needs_mpirun():
            self._replace_tester(self._settings.patience)
        return self._tester.ask(load, self._settings.timeout, self._send)

    def _test(self, test: Message) -> Done:
        assert self._load
        done = self._tester.ask(test, 2 * self._settings.patience, self._send)
        if done["spent"] and not (self._needs_mpirun() or self._closing):  # MPI starts only once
            done["spent"] = bool(self._prepare(self._load)["error"])
        return done

    def _needs_mpirun(self) -> bool:
        return self._load is not None and registry().backend(self._load["backend"]).needs_mpirun

    def _replace_tester(self, seconds: float) -> None:
        self._tester.stop(seconds)
        self._tester = Tester(self._settings)

    def close(self, healthy: bool) -> None:
        self._closing = True
        self._tester.stop(self._settings.timeout if healthy else _STOP_SECONDS)
