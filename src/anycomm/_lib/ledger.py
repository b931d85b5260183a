"""Sends the signatures of calls to the hub, for ranks that don't compare them in shared memory."""

import binascii
import threading
from collections import deque
from typing import TYPE_CHECKING

from anycomm._native import recorder
from anycomm._native.recorder import Call

if TYPE_CHECKING:
    from anycomm._lib.group import Group

MOST_CALLS = 1 << 16


class Ledger:
    def __init__(self, group: "Group") -> None:
        self._group = group
        self.lock = threading.RLock()
        self.holds_messages = False
        """Whether every message waits until both ends' calls have been compared."""
        self._verified: dict[int, int] = {}
        self._kept: dict[int, deque[list[Call]]] = {}

    def flush(self) -> None:
        group = self._group
        with self.lock:
            while unchecked := group.unchecked:
                calls = unchecked[:MOST_CALLS]
                del unchecked[: len(calls)]
                for lane, some in recorder.by_lane(calls).items():
                    self._kept.setdefault(lane, deque()).append(some)
                    packed = binascii.b2a_base64(recorder.signatures(some)).decode()
                    message = {"t": "log", "group": group.key, "lane": lane, "signatures": packed}
                    group.job.send(message)

    def verify(self, lane: int, count: int) -> None:
        self._verified[lane] = count
        kept = self._kept[lane]
        while kept and kept[0][-1].number < count:
            kept.popleft()

    def verified(self, call: Call) -> bool:
        """Whether every rank in the call has made it, and they agree."""
        return self._verified.get(call.lane, 0) > call.number

    def kept(self, lane: int) -> list[Call]:
        with self.lock:
            calls = [call for some in self._kept.get(lane, ()) for call in some]
            return calls + list(self._group.unchecked or ())
