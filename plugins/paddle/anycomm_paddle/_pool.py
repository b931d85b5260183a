"""The process groups of one channel, and their reuse.

Paddle never frees a group, with its threads, sockets and GPU memory. So a closed channel's groups
wait here for the next channel among the same processes.
"""

import contextlib
import itertools
import json
import secrets
import signal
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from anycomm.plugin import Bootstrap
from anycomm_paddle import _sockets, _store

_MAX_OFFERED = 64
_gids = itertools.count(1_000_000_007)  # far above the ids that Paddle gives the user's groups
_serials = itertools.count()
_idle: dict[tuple[object, ...], list["GroupSet"]] = {}
_idle_lock = threading.Lock()

build_lock = threading.Lock()
"""Held while a group is built, because Paddle registers it in tables that have no lock."""


_FAULTS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT}


@contextlib.contextmanager
def _signals_elsewhere() -> Iterator[None]:
    """Have other threads take the signals: Paddle's store fails if one interrupts it."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - _FAULTS)
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


class Member(NamedTuple):
    store: _store.Address
    """The address of the member's store server, which also identifies its process."""
    device: str


@dataclass
class GroupSet:
    """One channel's process groups: one of all ranks, and on Gloo one for each ordered pair."""

    name: str
    kind: str
    members: tuple[Member, ...]
    rank: int
    serial: int = field(default_factory=lambda: next(_serials))
    groups: dict[tuple[int, int] | None, Any] = field(default_factory=dict)
    connections: list[_sockets.Descriptor] = field(default_factory=list)
    _holds_lock: list[None] = field(default_factory=list)  # a list, since only one `pop` succeeds

    @contextlib.contextmanager
    def build(self, label: str, ranks: Sequence[int]) -> Iterator[tuple[Any, int]]:
        """The store and the id for a new group of these ranks, which all call this together."""
        gid = next(_gids)
        host, name = self.members[ranks[0]].store, f"{self.name}/{label}"
        with (
            _signals_elsewhere(),
            _store.group_store(host, name, len(ranks), gid, self.connections) as store,
        ):
            # The members take their locks in one order for all groups, and only when all are
            # here, so that building several groups at once can't deadlock.
            turn = sorted(ranks, key=self.members.__getitem__).index(self.rank)
            store.set(f"here {turn}", "yes")
            for key in [f"locked {turn - 1}"] if turn else [f"here {n}" for n in range(len(ranks))]:
                store.wait(key)
            build_lock.acquire()
            self._holds_lock.append(None)
            try:
                store.set(f"locked {turn}", "yes")
                store.wait(f"locked {len(ranks) - 1}")
                yield store, gid
            finally:
                self.unlock()

    def unlock(self) -> None:
        """Give up the build lock, if it is held for this. Any thread may call it."""
        with contextlib.suppress(IndexError):
            self._holds_lock.pop()
            build_lock.release()

    def disconnect(self) -> None:
        """End any wait in the store, or in Gloo. Any thread may call it."""
        _sockets.shut_down(self.connections)

    def release(self) -> None:
        """Return the groups to the pool for a later channel. They must be idle and undamaged."""
        _add_idle([self])


def _add_idle(group_sets: list[GroupSet]) -> None:
    with _idle_lock:
        for group_set in group_sets:
            _idle.setdefault((group_set.kind, group_set.members), []).append(group_set)


def acquire(kind: str, rank: int, device: str, bootstrap: Bootstrap) -> GroupSet:
    """The oldest group set that is idle on every rank, or else a new one. Collective."""

    def gather(value: object) -> list[Any]:
        return [json.loads(data) for data in bootstrap.all_gather(json.dumps(value).encode())]

    records = gather([_store.serve(bootstrap.address), device, secrets.token_hex(8)])
    members = tuple(Member(_store.Address(*store), device) for store, device, _ in records)
    with _idle_lock:
        idle = sorted(_idle.pop((kind, members), []), key=lambda group_set: group_set.serial)
    try:
        offers = gather([group_set.name for group_set in idle[:_MAX_OFFERED]])
        for name in offers[0]:
            if all(name in offer for offer in offers):
                return idle.pop([group_set.name for group_set in idle].index(name))
        return GroupSet(records[0][2], kind, members, rank)
    finally:
        _add_idle(idle)
