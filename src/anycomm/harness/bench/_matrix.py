"""Times a message over every ordered pair of ranks, one pair at a time."""

import itertools
from collections.abc import Sequence
from typing import cast

import numpy as np

from anycomm import _introspect
from anycomm.harness.bench import _links, _timing
from anycomm.harness.bench._memory import together
from anycomm.harness.bench._messages import Link
from anycomm.harness.bench._rounds import summary, warm_up
from anycomm.harness.bench._series import blank, record
from anycomm.harness.bench._session import Contender, Session
from anycomm.harness.bench._stock import Point, Stock
from anycomm.harness.bench._timing import Probe
from anycomm.harness.operations import Array
from anycomm.harness.results import Matrix, Result

# What a rank notes for each peer in one pass, by its own clock.
_SEND_BEGAN, _RECV_BEGAN, _RECV_ENDED = range(3)


class _Survey:
    def __init__(self, session: Session, point: Point, contender: Contender, stock: Stock) -> None:
        self._session, self._comm = session, contender.channels.world
        self._link = cast(Link, stock.tasks[0])
        self._finish = contender.finish([self._comm])
        self._greeting, self._reply = (contender.arrays.empty((1,), "uint8") for _ in range(2))
        self._origin: int = session.control.broadcast_object(_timing.clock())
        self._pairs = list(itertools.permutations(range(self._comm.size), 2))
        self._result = blank(session, point, contender)
        self._times: list[Array] = []
        self._arrivals: list[Array] = []

    def _now(self) -> float:
        return (_timing.clock() - self._origin) / 1000

    def _cross(self, source: int, destination: int, stamps: Array) -> None:
        comm, link = self._comm, self._link
        if comm.rank not in (source, destination):
            return
        peer = source + destination - comm.rank
        # The two ends greet each other first, so that a late rank doesn't pass for a slow link.
        comm.exchange([(self._greeting, peer)], [(self._reply, peer)])
        self._finish()
        began = self._now()
        if comm.rank == source:
            comm.send(link.x, peer)
            self._finish()
            stamps[_SEND_BEGAN, peer] = began
        else:
            comm.recv(link.out, peer)
            self._finish()
            stamps[_RECV_ENDED, peer] = self._now()
            stamps[_RECV_BEGAN, peer] = began

    def one_pass(self) -> tuple[Array, Array]:
        """This rank's stamps, and when it was ready for each pair."""
        stamps, ready = np.zeros((3, self._comm.size)), []
        for source, destination in self._pairs:
            self._session.control.barrier()
            ready.append(self._now())
            self._cross(source, destination, stamps)
        return stamps, np.array(ready)

    def validate(self) -> None:
        control, link, counts = self._session.control, self._link, [0]

        def count() -> None:
            counts.append(link.wrong(()))

        for source, destination in self._pairs:
            receives, link.peer = control.rank == destination, source
            together(control, link.reset if receives else _timing.nothing)
            self._cross(source, destination, np.zeros((3, control.size)))
            together(control, count if receives else _timing.nothing)
        self._result.wrong = int(control.all_reduce(np.array([sum(counts)]))[0])

    def take_round(self, passes: int) -> None:
        control = self._session.control
        mine = [self.one_pass() for _ in range(passes)]
        path = _introspect.last_path(self._comm)
        # [kind of stamp][pass, rank, peer], and [pair of each pass, rank]
        stamps = control.all_gather(np.array([own for own, _ in mine])).transpose(2, 1, 0, 3)
        ready = control.all_gather(np.concatenate([own for _, own in mine])).T
        sent = stamps[_SEND_BEGAN]
        awaited, received = (stamps[kind].swapaxes(1, 2) for kind in (_RECV_BEGAN, _RECV_ENDED))
        clocks = [place.kernel for place in self._session.places]
        offsets = _links.clock_offsets((received - sent).min(axis=0), clocks)  # clocks drift
        began = np.maximum(sent - offsets[:, None], awaited - offsets)
        self._times.append(np.maximum(received - offsets - began, 0.001))
        self._arrivals.append(ready - offsets)
        self._result.path = control.broadcast_object(path)

    def conclude(self) -> Result:
        times = np.concatenate(self._times)
        medians = np.median(times, axis=0).round(4)
        source, destination = max(self._pairs, key=lambda pair: medians[pair])
        record(self._result, summary([t[:, source, destination].tolist() for t in self._times]))
        links, ranks = _links.slow_links(times, [place.host for place in self._session.places])
        late_us, late = _links.late_ranks(np.concatenate(self._arrivals))
        grid = np.where(np.eye(len(medians), dtype=bool), np.array(None), medians).tolist()
        self._result.matrix = Matrix(
            time_us=grid, late_us=late_us, slow_links=links, slow_ranks=ranks, late_ranks=late
        )
        return self._result


def survey(
    session: Session, point: Point, entrants: Sequence[tuple[Contender, Stock]]
) -> list[Result]:
    effort = session.settings.effort
    surveys = [_Survey(session, point, *entrant) for entrant in entrants]
    if session.settings.validate:
        for each in surveys:
            each.validate()
    costs = [warm_up(session.control, Probe(each.one_pass), effort) for each in surveys]
    for counts in zip(*map(effort.counts, costs), strict=True):
        for each, passes in zip(surveys, counts, strict=True):
            each.take_round(passes)
    return [each.conclude() for each in surveys]
