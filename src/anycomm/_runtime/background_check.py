"""Sends the signatures of calls to the hub, for ranks that don't compare them in shared memory."""

import binascii
import threading
from collections import deque

from anycomm._core import call_log
from anycomm._core.call_log import Call
from anycomm._core.checker import BackgroundChecker
from anycomm._core.drivers import Driver
from anycomm._runtime.health import GroupHealth

MOST_CALLS = 1 << 16


class HubChecker(BackgroundChecker):
    """With `holds`, every call waits until the hub has compared it."""

    def __init__(self, group: GroupHealth, driver: Driver, holds: bool) -> None:
        supervised = driver.streams is not None and driver.streams.supervised
        super().__init__(holds, driver.stream_ordered, supervised, driver.backend.blocking)
        self._group = group
        self._lock = threading.RLock()  # keeps the callers' and the monitor's flushes in order
        # Kept to describe a mismatch. Appended under the lock; only the monitor thread removes.
        self._sent: dict[int, deque[list[Call]]] = {}

    def flush(self) -> None:
        group = self._group
        with self._lock:
            if self.unsent:
                group.job.expect_answer()
            while self.unsent:
                calls = self.unsent[:MOST_CALLS]
                del self.unsent[: len(calls)]
                for lane, some in call_log.by_lane(calls).items():
                    self._sent.setdefault(lane, deque()).append(some)
                    packed = binascii.b2a_base64(call_log.signatures(some)).decode()
                    message = {"t": "log", "group": group.key, "lane": lane, "signatures": packed}
                    group.job.send(message)
            self.backlogged = group.job.hub_is_behind()

    def wait(self, call: Call, seconds: float) -> None:
        with self._group.news:
            self._group.news.wait_for(
                lambda: self.verified.get(call.lane, 0) > call.number, seconds
            )

    def verify(self, lane: int, count: int) -> None:
        """Every rank has made the lane's first `count` calls, and they agree."""
        self.verified[lane] = count
        sent = self._sent[lane]
        while sent and sent[0][-1].number < count:
            sent.popleft()

    def unverified(self) -> list[Call]:
        with self._lock:
            # The monitor thread removes from a deque without the lock, so this reads a copy.
            batches = [some for sent in self._sent.values() for some in sent.copy()]
            calls = [call for some in (*batches, self.unsent) for call in some]
        return [call for call in calls if call.number >= self.verified.get(call.lane, 0)]
