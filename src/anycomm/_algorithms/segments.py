"""Overlaps the steps within a host with those between hosts, a segment at a time."""

from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from anycomm._core.steps import Steps
from anycomm.plugin import Handle
from anycomm.plugin._backend import Stepping

IN_FLIGHT = 4

Part = Iterable[Handle | None]


class Segment(NamedTuple):
    """Steps that have not begun. A host's ranks take `up` and `down` together."""

    up: Part
    across: Part | None
    """None if this rank has nothing to move between hosts."""
    down: Part


class Overlap:
    """Runs one collective's segments at a time.

    It outlives their steps, so an interruption frees no memory that a library is still writing.
    """

    def __init__(self) -> None:
        self._local = Steps(())
        self._crossings: deque[Steps] = deque()  # they run in order, so that their messages match

    def run(self, segments: Iterable[Segment]) -> Stepping[None]:
        begun: deque[tuple[Steps | None, Part]] = deque()
        for segment in segments:
            yield from self._beside_crossings(segment.up)
            crossing = None if segment.across is None else Steps(segment.across)
            if crossing is not None:
                self._crossings.append(crossing)
            begun.append((crossing, segment.down))
            if len(begun) == IN_FLIGHT:
                yield from self._end(*begun.popleft())
        while begun:
            yield from self._end(*begun.popleft())

    def _end(self, crossing: Steps | None, down: Part) -> Stepping[None]:
        while crossing in self._crossings:
            yield self._crossings[0]
            self._crossings.popleft()
        yield from self._beside_crossings(down)

    def _beside_crossings(self, local: Part) -> Stepping[None]:
        self._local = Steps(local)
        yield self
        yield self._local  # alone, it can be slept on

    def done(self) -> bool:
        """As a handle: it advances both levels, until either has nothing left to do."""
        while self._crossings and self._crossings[0].done():
            self._crossings.popleft()
        return self._local.done() or not self._crossings
