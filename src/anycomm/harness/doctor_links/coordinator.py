"""Runs the survey over the agents that have come. It waits for no host without a deadline."""

import math
import os
import socket
from collections.abc import Callable, Iterable

from anycomm._control import protocol, sockets
from anycomm._control.event_loop import EventLoop
from anycomm._control.handshake import Credentials
from anycomm._control.protocol import Message
from anycomm._control.rendezvous_server import allow_descriptors
from anycomm._control.server import RankServer
from anycomm._core import clock
from anycomm._errors import CommError
from anycomm.harness.doctor_links import messages
from anycomm.harness.doctor_links.messages import BEAT_SECONDS, Done
from anycomm.harness.doctor_links.report import Finding, Loss, Report
from anycomm.harness.doctor_links.roster import GAVE_UP, TERMINATED, Roster
from anycomm.harness.doctor_links.settings import Settings
from anycomm.harness.doctor_links.survey import Reading, Round, Survey
from anycomm.plugin import Launch
from anycomm.plugin._registry import registry

STANDBYS = 2
_SIGTERM_SECONDS = 1.0  # how much later than other ranks this one may get the launcher's signal


class Coordinator:
    """For one thread, though a signal handler may set `interrupted`."""

    def __init__(
        self, launch: Launch, settings: Settings, credentials: Credentials, roster: Roster
    ) -> None:
        self._launch, self._settings, self._roster = launch, settings, roster
        self.interrupted = False
        self._loop = EventLoop()
        link_timeout = sockets.link_timeout(settings.patience)
        self._server = RankServer(self._loop, credentials, self, link_timeout)
        self._heard: dict[int, float] = {}  # when, for each rank that is not lost
        self._beat_at = 0.0
        self._order = ""  # the id of the latest
        self._answers: dict[int, Done] = {}
        self._pending: set[int] = set()
        allow_descriptors(2 * launch.size + 1024)

    def listen(self, listener: socket.socket) -> None:
        self._server.listen(listener)

    def run(self, seconds: float, progress: Callable[[str], None]) -> Report:
        """The ranks get that long to arrive."""
        roster = self._roster
        self._serve(lambda: not roster.awaited, seconds)
        self._server.stop_listening()
        if error := self._server.accept_error:
            raise CommError(f"the coordinator can't accept more ranks ({error}); raise `ulimit -n`")
        roster.close(None if self.interrupted else seconds)
        report = Report(self._launch.launcher, roster.hosts)
        if roster.awaited and (refusal := self._server.last_refusal):
            report.obstacles.append(f"a process was turned away as {refusal}")
        if len(roster.present()) > 1 and not self.interrupted:
            self._name_standbys()
            progress("loading the backend")
            if self._load(report):
                self._survey(report, progress)
        if TERMINATED in roster.losses.values():
            self._serve(lambda: False, _SIGTERM_SECONDS)
        self._loop.turn(0)  # for what came before a signal, while this process was stopped
        roster.accuse(report, self.interrupted)
        report.bad_hosts.sort()
        if self.interrupted:
            report.obstacles.append("the job was ended before the tests were done")
        return report

    def dismiss(self, status: int) -> None:
        """Tell the agents, and wait for them to leave: a close could discard the message."""
        self._server.send(list(self._server.connected), messages.End(t="end", status=status))
        self._serve(lambda: not self._heard, BEAT_SECONDS)

    def close(self) -> None:
        self._server.close()
        self._loop.close()

    def _speaker(self, host: int) -> int:
        return self._roster.hosts[host].ranks[0]

    def _name_standbys(self) -> None:
        roster = self._roster
        places = [
            (rank, roster.hosts[host].name, roster.arrivals[rank]["address"])
            for host in roster.present()
            if (rank := self._speaker(host)) != self._launch.rank
        ][:STANDBYS]
        chosen = {rank for rank, _, _ in places}
        told = messages.Standbys(t="standbys", places=places, hosts=[])
        self._server.send(set(roster.arrivals) - chosen, told)
        self._server.send(chosen, {**told, "hosts": roster.hosts})

    def _load(self, report: Report) -> bool:
        """Have the hosts load the first backend that all of them can use. True if any has."""
        roster = self._roster
        speakers = {self._speaker(host) for host in roster.present()}
        offers = [roster.arrivals[rank]["backends"] for rank in sorted(speakers)]
        common = [name for name in offers[0] if all(name in offer for offer in offers)]
        whole = len(self._heard) == self._launch.size
        usable = [name for name in common if whole or not registry().backend(name).needs_mpirun]
        if not usable:
            report.refused = not common
            report.obstacles.append(
                f"{common[0]} can't start without every rank; name a Gloo backend to test the rest"
                if common
                else "the hosts have no backend in common; `anycomm backends` lists each one's"
            )
            return False
        report.backend = usable[0]
        together = registry().backend(report.backend).needs_mpirun
        needed = set(self._heard) if together else speakers
        load = messages.Load(t="load", id=self._new_order(needed), backend=usable[0], needed=True)
        self._server.send(needed, load)
        self._server.send(set(self._heard) - needed, {**load, "id": "", "needed": False})
        self._serve(lambda: not self._pending or bool(together and roster.losses))
        errors = {rank: done["error"] for rank, done in self._answers.items() if done["error"]}
        if self._pending or len(errors) == len(needed) or (together and errors):
            report.refused = not (roster.losses or self.interrupted)
            cause = next(iter(errors.values()), "a rank was lost")
            if not self.interrupted:
                report.obstacles.append(f"{report.backend} did not start: {cause}")
            return False
        for rank, error in errors.items():
            roster.lose(rank, Loss("failing", f"{report.backend} did not start: {error}"))
        return True

    def _survey(self, report: Report, progress: Callable[[str], None]) -> None:
        survey = Survey(len(report.hosts), self._settings.all_pairs)
        for host in self._roster.lost():
            survey.drop(host)
        stranded: list[Finding] = []
        for each in survey.rounds():
            progress(f"round {survey.rounds_taken}" + ": testing again" * each.again)
            self._order_tests(each)
            self._serve(lambda: not self._pending)
            if self.interrupted:
                break
            for host in self._roster.lost():
                survey.drop(host)
            for pair in each.pairs:
                answers = {h: a for h in pair if (a := self._answers.get(self._speaker(h)))}
                error = max((done["error"] for done in answers.values()), key=len, default="")
                values = [v for done in answers.values() if isinstance(v := done["value"], list)]
                if error or not values:
                    survey.record(pair, error)
                else:
                    survey.record(pair, Reading(*values[0][:3]), max(value[3] for value in values))
                if spent := [host for host, done in answers.items() if done["spent"]]:
                    stranded.append(Finding(pair, "failing", error))
                    for host in spent:
                        survey.drop(host)
        report.add(survey)
        # At a death, MPI ends the other testers too.
        if stranded and not (self.interrupted and self._roster.lost(interrupted=True)):
            known = {*self._roster.lost(), *(finding.hosts[0] for finding in report.bad_hosts)}
            report.undecided += [each for each in stranded if known.isdisjoint(each.hosts)]
            report.obstacles.append(
                f"{report.backend} could not be started again after a test hung, so those hosts "
                "made no more; name a Gloo backend to go on past such a fault"
            )

    def _order_tests(self, each: Round) -> None:
        pairs = [[self._speaker(host) for host in pair] for pair in each.pairs]
        order = self._new_order(rank for ranks in pairs for rank in ranks)
        for ranks in pairs:
            address = self._roster.arrivals[ranks[0]]["address"]
            for side, (rank, peer) in enumerate((ranks, ranks[::-1])):
                test = messages.Test(
                    t="test", id=order, side=side, peer=peer, address=address, again=each.again
                )
                self._server.send([rank], test)

    def _new_order(self, ranks: Iterable[int]) -> str:
        self._order, self._answers = os.urandom(8).hex(), {}
        self._pending = {rank for rank in ranks if rank in self._heard}
        return self._order

    def _serve(self, until: Callable[[], bool], seconds: float = math.inf) -> None:
        """An agent that is heard answers every order in time, so `until` can wait for answers."""
        deadline, silence = clock.now() + seconds, self._settings.silence
        while not (until() or self.interrupted) and clock.now() < deadline:
            self._loop.turn(clock.LOOK_SECONDS)
            if (now := clock.now()) - self._beat_at > BEAT_SECONDS:
                self._beat_at = now
                self._server.send(list(self._server.connected), messages.Beat(t="beat"))
                for rank in [rank for rank, at in self._heard.items() if now - at > silence]:
                    self._lose(rank, Loss("hung", f"rank {rank} was silent for {silence:g} s"))

    def _lose(self, rank: int, loss: Loss) -> None:
        self._heard.pop(rank, None)
        self._pending.discard(rank)
        self._roster.lose(rank, loss)

    # What the RankServer reports

    def joined(self, rank: int) -> None:
        self._heard[rank] = clock.now()

    def receive(self, rank: int, message: Message) -> None:
        if rank not in self._heard:
            return
        self._heard[rank] = clock.now()
        match message["t"]:
            case "arrival":
                arrival = protocol.parse(message, messages.Arrival)
                if not self._order:  # a later one is in no host
                    self._roster.add(rank, self._server.connected[rank].host, arrival)
            case "relay":
                self._server.send([protocol.parse(message, messages.Relay)["peer"]], message)
            case "done":
                if (done := protocol.parse(message, Done))["id"] == self._order:
                    self._answers[rank] = done
                    self._pending.discard(rank)
            case "leaving":
                terminated = protocol.parse(message, messages.Leaving)["why"] == "terminated"
                self._lose(rank, TERMINATED if terminated else GAVE_UP)

    def left(self, rank: int, reason: str | None) -> None:
        if "can't be reached" in (reason or ""):
            self._lose(rank, Loss("unreachable", f"cut off from {socket.gethostname()}"))
        else:
            self._lose(rank, Loss("dead", f"rank {rank} died"))
