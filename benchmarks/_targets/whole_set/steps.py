"""Joins a point's calls into one step, for anycomm and for each variant of mpi4py."""

from collections.abc import Callable
from typing import Any

import numpy as np

from _targets.whole_set import collectives, messages, objects, uneven
from _targets.whole_set.case import RANKS, Case
from _targets.whole_set.points import AXES, Point
from _targets.whole_set.source import Scope, overlapped

OURS = "anycomm"
_IN_FLIGHT = {"in-flight": 4, "in-flight-8": 8}
_CASES: dict[str, type[Case]] = {
    **dict.fromkeys(collectives.RULES, collectives.Collective),
    **dict.fromkeys((op for op in AXES if op.endswith("_object")), objects.Objects),
    "barrier": collectives.Barrier,
    "broadcast": collectives.Broadcast,
    "split_close": collectives.SplitClose,
    "all_gather_v": uneven.AllGatherV,
    "all_to_all_v": uneven.AllToAllV,
    "pingpong": messages.SendRecv,
    "stream": messages.SendRecv,
    "isend_irecv": messages.IsendIrecv,
    "halo": messages.Halo,
    "exchange": messages.Exchange,
}


def _cases(scope: Scope, point: Point) -> list[Case]:
    if point.op == "gather_scatter":
        parts = [point._replace(op=op) for op in ("gather", "scatter")]
        return [collectives.Collective(scope, part, 0, at) for at, part in enumerate(parts)]
    if "root-each" in point.form or point.op.startswith("pingpong"):
        roots = list(range(RANKS))
    else:
        roots = [RANKS - 1 if "root-last" in point.form else 0]
    calls = _IN_FLIGHT.get(point.form[0], len(roots))
    return [_CASES[point.op](scope, point, roots[at % len(roots)], at) for at in range(calls)]


class Step:
    """A side is `OURS` or a variant of mpi4py. All sides use the same arrays."""

    def __init__(self, scope: Scope, point: Point) -> None:
        self._scope, self._point, self._cases = scope, point, _cases(scope, point)
        self.sides = [OURS, *self._cases[0].variants()]
        self.calls = len(self._cases)
        pending = point.form[0] == "pending"
        one_way = point.op.startswith("stream")
        self._posts_irecv = pending and (scope.rank == 0 or not one_way)
        self._answers_irecv = pending and (scope.rank == 1 or not one_way)
        self._sent, self._received = np.ones(2, np.float32), np.zeros(2, np.float32)
        self._sources = {side: self._source(side) for side in self.sides}

    def _source(self, side: str) -> tuple[list[str], str]:
        """The statements, and an expression for the list of the cases' results."""
        fragments = [case.ours() if side == OURS else case.theirs(side) for case in self._cases]
        together = self._point.form[0] in _IN_FLIGHT
        groups = [fragments] if together else [[fragment] for fragment in fragments]
        lines = [line for group in groups for line in overlapped(group)]
        results = f"[{', '.join(fragment.result for fragment in fragments)}]"
        return self._behind_irecv(side, lines), results

    def _behind_irecv(self, side: str, lines: list[str]) -> list[str]:
        scope, mpi = self._scope, self._scope.mpi
        buffers: list[Any] = [self._sent, self._received]
        irecv, send, wait, address = "comm.irecv", "comm.send", "wait", str(scope.peer)
        if side != OURS:
            buffers = [[mpi.buffer(array), mpi.FLOAT] for array in buffers]
            irecv, send, wait = "world.Irecv", "world.Send", "Wait"
            address += ", 1"  # a tag, so that the irecv can't take the step's own messages
        sent, received = map(scope.constant, buffers)
        if self._answers_irecv:
            lines = [*lines, f"{send}({sent}, {address})"]
        if self._posts_irecv:
            lines = [f"pending = {irecv}({received}, {address})", *lines, f"pending.{wait}()"]
        return lines

    def repeated(self, side: str, times: int) -> Callable[[], None]:
        return self._scope.function(self._sources[side][0] * times)

    def is_right(self, side: str) -> bool:
        """Run the step once on fresh data, and check what this rank got."""
        lines, results = self._sources[side]
        self._received[:] = 0
        for case in self._cases:
            case.reset()
        got = self._scope.function([*lines, f"return {results}"])()
        if self._posts_irecv and not self._received.all():
            return False
        return all(case.is_right(result) for case, result in zip(self._cases, got, strict=True))
