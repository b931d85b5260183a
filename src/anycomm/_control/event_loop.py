"""A loop over sockets and timers, for one thread. asyncio would slow the hub's start."""

import heapq
import itertools
import selectors
import socket
import time
from collections.abc import Callable

Action = Callable[[], None]


class EventLoop:
    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()
        self._timers: list[tuple[float, int, Action]] = []
        self._order = itertools.count()

    def watch(self, sock: socket.socket, on_ready: Action) -> None:
        """Call `on_ready` whenever the socket can be read."""
        self._selector.register(sock, selectors.EVENT_READ, (sock, on_ready))

    def watch_writes(self, sock: socket.socket, wanted: bool) -> None:
        """Whether to call it also when the socket can be written."""
        key = self._selector.get_key(sock)
        events = selectors.EVENT_READ | (selectors.EVENT_WRITE if wanted else 0)
        if events != key.events:
            self._selector.modify(sock, events, key.data)

    def unwatch(self, sock: socket.socket) -> None:
        self._selector.unregister(sock)

    def later(self, seconds: float, action: Action) -> None:
        heapq.heappush(self._timers, (time.monotonic() + seconds, next(self._order), action))

    def turn(self, seconds: float) -> None:
        """Wait at most that long for sockets or timers, and handle all that are ready.

        A timer runs only after the sockets have been read since it was due. So however long the
        handlers take, nothing that came in time is taken for late.
        """
        began = time.monotonic()
        if self._timers:
            seconds = min(seconds, max(self._timers[0][0] - began, 0))
        for key, _ in self._selector.select(seconds):
            sock, on_ready = key.data
            if sock.fileno() >= 0:  # an earlier handler may have closed it
                on_ready()
        while self._timers and self._timers[0][0] <= began:
            heapq.heappop(self._timers)[2]()

    def close(self) -> None:
        self._selector.close()
