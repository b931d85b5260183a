"""Threads that make the calls of a library that can only block."""

import queue
import threading
import time
from collections.abc import Callable
from typing import Any

IDLE_SECONDS = 10.0


class Countdown:
    """A handle on calls that worker threads are making. They call `finished`; one thread waits."""

    def __init__(self, count: int) -> None:
        self._left = [None] * count
        self._error: BaseException | None = None
        self._lock = threading.Lock()
        self._open = threading.Lock()
        self._open.acquire()

    def finished(self, error: BaseException | None) -> None:
        with self._lock:
            if not self._left:
                return
            self._error = error
            del self._left[0 if error else -1 :]
            if not self._left:
                self._open.release()

    def done(self) -> bool:
        if self._error is not None:
            raise self._error
        return not self._left

    def wait(self, seconds: float) -> bool:
        if self._left:
            self._open.acquire(timeout=seconds)
        return self.done()


Task = tuple[object, Callable[..., object], tuple[Any, ...]]
"""The key of the thread that is to make a call, the function, and its arguments."""
_Order = tuple[Countdown, Callable[..., object], tuple[Any, ...]]


class Workers:
    """A thread for each key that has work. They are daemons, since a library may never return."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        # Under the lock, by callers and by workers that retire.
        self._threads: dict[object, tuple[queue.SimpleQueue[_Order | None], threading.Thread]] = {}

    def start(self, tasks: list[Task]) -> Countdown:
        countdown = Countdown(len(tasks))
        for key, function, arguments in tasks:
            self._submit(key, (countdown, function, arguments))
        return countdown

    def _submit(self, key: object, order: _Order) -> None:
        with self._lock:
            if key not in self._threads:
                orders: queue.SimpleQueue[_Order | None] = queue.SimpleQueue()
                thread = threading.Thread(
                    target=self._work, args=(key, orders), name="anycomm-worker", daemon=True
                )
                thread.start()
                self._threads[key] = orders, thread
            self._threads[key][0].put(order)

    def _work(self, key: object, orders: "queue.SimpleQueue[_Order | None]") -> None:
        while True:
            try:
                order = orders.get(timeout=IDLE_SECONDS)
            except queue.Empty:
                with self._lock:
                    if orders.empty():
                        self._threads.pop(key, None)
                        return
                continue
            if order is None:
                return
            countdown, function, arguments = order
            try:
                function(*arguments)
            except BaseException as error:
                countdown.finished(error)
            else:
                countdown.finished(None)
            del order, countdown, function, arguments  # or an idle thread would hold the buffers

    def stop(self, seconds: float) -> None:
        with self._lock:
            threads, self._threads = list(self._threads.values()), {}
        for orders, _ in threads:
            orders.put(None)
        deadline = time.monotonic() + seconds
        for _, thread in threads:
            thread.join(max(deadline - time.monotonic(), 0))
