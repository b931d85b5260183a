"""Makes a gather and a barrier on each of the groups that another library owns, under a deadline.

The library's calls run on a thread, as they may never return. Meanwhile the ranks compare their
progress through the hub, which needs no device and so can't get in the library's way. So they all
stop together, and raise the same error.
"""

import json
import threading
import zlib
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from anycomm._control.faults import name_ranks
from anycomm._core import clock
from anycomm._errors import CommError, CommTimeoutError
from anycomm._runtime.group import Group
from anycomm.plugin import LibraryGroup

ROUND_SECONDS = 0.25
GRACE_SECONDS = 1.0
"""How long past the deadline a round waits for a rank, before the hub is asked what it is doing."""
_CALLS = ("gather", "barrier")
_MOST_REASON = 600  # characters
_MOST_IDS = 16

Key = tuple[int, ...]
"""Tells a group from all others. Ranks take their groups in this order, so none can deadlock."""


class Place(NamedTuple):
    """The call that a rank is in."""

    key: Key
    call: int
    """An index into _CALLS."""
    group: str
    ranks: Sequence[int]
    failure: str = ""


def title(group: LibraryGroup) -> str:
    return f"the group {group.name} of {name_ranks(group.ranks)}"


def reason(error: Exception) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:_MOST_REASON]


def misplaced(ids: Sequence[int], expected: Sequence[int]) -> str:
    """The list or, if it is long, its part from the first wrong id on."""
    if len(ids) <= _MOST_IDS:
        return str(ids)
    pairs = enumerate(zip(ids, expected, strict=False))
    start = next((at for at, (got, right) in pairs if got != right), 0)
    return f"{ids[start : start + _MOST_IDS]} from place {start} on"


def _in_order(groups: Sequence[LibraryGroup]) -> dict[Key, LibraryGroup]:
    keyed, seen = {}, Counter[Key]()
    for group in groups:
        ranks = len(group.ranks), min(group.ranks), zlib.crc32(repr([*group.ranks]).encode())
        seen[ranks] += 1
        keyed[*ranks, seen[ranks]] = group
    return dict(sorted(keyed.items()))


def _gather_ids(group: LibraryGroup, rank: int) -> None:
    ids = [int.from_bytes(row) for row in group.all_gather(rank.to_bytes(4))]
    if ids != list(group.ranks):
        raise ValueError(f"it gathered the rank ids as {misplaced(ids, group.ranks)}")


class _Caller(threading.Thread):
    """It alone writes `place`, and the thread that starts it writes `stopped`."""

    def __init__(self, groups: dict[Key, LibraryGroup], rank: int) -> None:
        super().__init__(name="anycomm-preflight", daemon=True)
        self._groups, self._rank = groups, rank
        self._places = [
            Place(key, call, title(group), [*group.ranks])
            for key, group in groups.items()
            for call in range(len(_CALLS))
        ]
        self.place = self._places[0] if groups else None
        """None once every call has returned."""
        self.stopped = False
        """It starts no more calls, since the program may go on to use the groups."""

    def run(self) -> None:
        for place in self._places:
            self.place, group = place, self._groups[place.key]
            if self.stopped:
                return
            try:
                group.barrier() if place.call else _gather_ids(group, self._rank)
            except Exception as error:
                self.place = place._replace(failure=reason(error))
                return
        self.place = None


def warm_up(
    group: Group, theirs: Sequence[LibraryGroup], deadline: float, timeout: float
) -> CommError | None:
    """Collective over `group`, whose ranks each give the library's groups that they are in.

    If a group fails, it gives the error and leaves `group` open, so that each rank can hear of it.
    `deadline` is a reading of the clock, `timeout` seconds after the caller began.
    """
    groups = _in_order(theirs)
    caller = _Caller(groups, group.rank)

    def gather(value: object) -> list[str]:
        with group.begin("barrier", round(max(deadline - clock.now(), 0) + GRACE_SECONDS, 1)):
            return group.gather(json.dumps(value))

    caller.start()
    try:
        while True:
            caller.join(min(max(deadline - clock.now(), 0.01), ROUND_SECONDS))
            place = caller.place
            over = place is not None and (bool(place.failure) or clock.now() > deadline)
            states = {json.loads(text) for text in set(gather(over if place else None))}
            if True in states:
                break
            if states == {None}:
                return None
        caller.stopped = True
        texts = gather(place)
        known = {text: Place(*fields) for text in set(texts) if (fields := json.loads(text))}
        places = {rank: known[text] for rank, text in enumerate(texts) if text in known}
        # No member of the first group can be held up by another group.
        first = min(known.values(), key=lambda place: (not place.failure, place.key, place.call))
        holders = [json.loads(text) for text in gather(tuple(first.key) in groups)]
    except CommError as error:  # a rank has died, or can't run Python
        where = f" in {caller.place.group}" if caller.place else ""
        error.args = (f"preflight failed{where}: {error}",)
        raise
    finally:
        caller.stopped = True
    verdict = _diagnose(first, places, holders, timeout)
    return group.job.with_hosts(verdict, verdict.ranks)


def _diagnose(
    first: Place, places: dict[int, Place], holders: list[bool], timeout: float
) -> CommError:
    """`holders` says for each rank whether it has the group of `first` among its own."""
    where = f"the {_CALLS[first.call]} on {first.group}"
    inside = [rank for rank, place in places.items() if place[:2] == first[:2]]
    missing = [rank for rank in first.ranks if not holders[rank]]
    lack = f"the object that {name_ranks(missing)} gave to preflight doesn't hold that group"
    if first.failure:
        failed = [rank for rank in inside if places[rank].failure]
        text = lack if missing else f"on {name_ranks(failed)}, {places[failed[0]].failure}"
        return CommError(f"preflight failed in {where}: {text}", missing or failed)
    head = f"preflight timed out after {timeout:g} s in {where}"
    if missing:
        return CommTimeoutError(f"{head}: {lack}", missing)
    if len(inside) < len(first.ranks):
        text = f"it has not returned on {name_ranks(inside)}, though it has on the others"
    else:
        text = (
            "all have called it, and its library doesn't say which is stuck; check their network, "
            "and that none has an earlier call pending on that group"
        )
    return CommTimeoutError(f"{head}: {text}", inside)
