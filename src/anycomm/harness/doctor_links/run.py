"""One rank's run: it finds the coordinator or becomes it, and moves on to a standby if need be."""

import contextlib
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple

from anycomm._control import interfaces, meeting, network, protocol, rendezvous
from anycomm._control.handshake import Credentials
from anycomm._control.rendezvous_client import ServerAddress
from anycomm._errors import CommError
from anycomm.harness.doctor_links.agent import Agent, Terminated
from anycomm.harness.doctor_links.coordinator import STANDBYS, Coordinator
from anycomm.harness.doctor_links.report import Host, Loss, Report
from anycomm.harness.doctor_links.roster import Roster, slurm_nodes
from anycomm.harness.doctor_links.settings import Settings
from anycomm.plugin import Launch


class _Standby(NamedTuple):
    rank: int
    """-1 if it is known only to be another."""
    name: str
    address: str


def check_links(
    launch: Launch,
    settings: Settings,
    publish: Callable[[Report], None],
    progress: Callable[[str], None],
) -> int:
    """Gives the exit status. Only the rank that speaks for the job calls the two functions.

    Raises CommError on a rank that is left without a coordinator.
    """
    if launch.local_size == launch.size:
        if launch.rank == 0:
            publish(Report(launch.launcher, [Host(socket.gethostname(), [*range(launch.size)])]))
        return 0
    agent, status = Agent(launch, settings), 128 + signal.SIGTERM
    try:
        with contextlib.suppress(Terminated), _on_sigterm(_raise_terminated):
            status = _Run(launch, settings, agent, publish, progress).take_part()
    finally:
        agent.close(healthy=status == 0)
    return status


def _raise_terminated() -> None:
    raise Terminated


@contextlib.contextmanager
def _on_sigterm(action: Callable[[], None]) -> Iterator[None]:
    previous = signal.signal(signal.SIGTERM, lambda *_: action())
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


class _Run:
    def __init__(
        self,
        launch: Launch,
        settings: Settings,
        agent: Agent,
        publish: Callable[[Report], None],
        progress: Callable[[str], None],
    ) -> None:
        self._launch, self._settings, self._agent = launch, settings, agent
        self._publish, self._progress = publish, progress
        self._losses: dict[int, Loss] = {}  # of the coordinators so far
        self._listener: socket.socket | None = None
        self._place, self._credentials = self._locate()

    def _locate(self) -> tuple[ServerAddress, Credentials]:
        """Where rank 0 is, by the same means as in `init`. Rank 0 opens its port."""
        launch, credentials = self._launch, rendezvous.credentials_of(self._launch, "links")
        token = credentials.secret
        if not os.environ.get("ANYCOMM_ADDR") and (found := self._locate_by_broadcast(token)):
            return found
        several_hosts = launch.local_size is not None
        if launch.address is None and (several_hosts or not launch.job):
            raise CommError(
                "nothing says where the hosts meet: set ANYCOMM_ADDR=host:port to rank 0's on "
                "every rank or, under mpirun, install mpi4py"
            )
        host, port = launch.address or ("localhost", 0)
        hosts = [] if network.is_loopback(host) and not several_hosts else [host]
        if launch.rank == 0 and hosts:
            self._listener = rendezvous.open_port(host, port)
        return ServerAddress(meeting.socket_name(f"links {launch.job}"), hosts, port), credentials

    def _locate_by_broadcast(self, token: bytes) -> tuple[ServerAddress, Credentials] | None:
        own = b""
        if self._launch.rank == 0:
            self._listener = network.listen(None, 0)
            own = protocol.encode(
                protocol.AddressRecord(
                    t="address",
                    tag=os.urandom(16).hex(),
                    secret=None if token else os.urandom(32).hex(),
                    port=self._listener.getsockname()[1],
                    host_name=socket.gethostname(),
                    addresses=interfaces.own_addresses()[:16],
                )
            )
        if (data := self._agent.broadcast(own)) is None:
            if self._listener:
                self._listener.close()
            self._listener = None
            return None
        record = rendezvous.read_record(data)
        secret = token or bytes.fromhex(record["secret"] or "")
        place = rendezvous.address_in(record, self._launch)
        return place, Credentials(record["tag"], self._launch.size, secret)

    def take_part(self) -> int:
        launch, settings, agent = self._launch, self._settings, self._agent
        if launch.rank == 0:
            return self._coordinate(self._place, settings.timeout)
        outcome = agent.attend(self._place, self._credentials, settings.timeout)
        if isinstance(outcome, int):
            return outcome
        first = self._losses[0] = outcome
        tried: set[str] = set()
        while standby := next((s for s in self._standbys() if s.name not in tried), None):
            tried.add(standby.name)
            name = meeting.socket_name(f"{self._place.name} {standby.name}")
            place = ServerAddress(name, [standby.address], self._place.port)
            if standby.rank == launch.rank:
                self._listener = rendezvous.open_port(standby.address, place.port)
                return self._coordinate(place, settings.silence)
            outcome = agent.attend(place, self._credentials, settings.silence)
            if isinstance(outcome, int):
                return outcome
            absent = outcome.kind == "absent"
            self._losses[standby.rank] = Loss("absent", "did not take over") if absent else outcome
        raise CommError(
            f"{socket.gethostname()} has no contact with rank 0's host ({first.detail}). If rank 0 "
            f"reports nothing, its host is at fault; otherwise {socket.gethostname()} is"
        )

    def _standbys(self) -> list[_Standby]:
        """Those that the coordinator named. Without it, only Slurm says which hosts there are."""
        launch = self._launch
        if self._agent.standbys or launch.launcher != "slurm":
            return [_Standby(*place) for place in self._agent.standbys]
        own = os.environ.get("SLURMD_NODENAME") if launch.local_rank == 0 else None
        nodes = slurm_nodes()[1 : 1 + STANDBYS]
        return [_Standby(launch.rank if node == own else -1, node, node) for node in nodes]

    def _coordinate(self, place: ServerAddress, seconds: float) -> int:
        launch = self._launch
        roster = Roster(launch, self._agent.hosts, self._losses)
        coordinator = Coordinator(launch, self._settings, self._credentials, roster)

        def interrupt() -> None:
            coordinator.interrupted = True

        with contextlib.closing(coordinator), _on_sigterm(interrupt):
            coordinator.listen(network.listen_locally(place.name))
            if self._listener:
                coordinator.listen(self._listener)
            own = place._replace(hosts=[]), self._credentials, seconds
            threading.Thread(target=self._agent.attend, args=own, daemon=True).start()
            report = coordinator.run(seconds, self._progress)
            if not (superseded := roster.is_superseded()):
                self._publish(report)
            coordinator.dismiss(report.status)
        if superseded:
            raise CommError(f"{socket.gethostname()} has lost contact with most other hosts")
        return report.status
