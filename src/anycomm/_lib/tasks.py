"""An operation in flight, and waiting for one."""

import time
from collections.abc import Callable, Generator, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from anycomm._lib import arguments
from anycomm._lib.progress import CHECK_SECONDS, progress
from anycomm._lib.work import Work
from anycomm._native.fast import pause
from anycomm._native.recorder import Call
from anycomm.plugin import Handle

if TYPE_CHECKING:
    from anycomm._lib.engine import Engine

T = TypeVar("T")
Steps = Generator[Handle, None, T]


class Task(Work[Any]):
    __slots__ = (
        "calls",
        "engine",
        "finished",
        "handle",
        "held",
        "limit",
        "nbytes",
        "order",
        "result",
        "since",
        "steps",
        "stream",
    )

    def __init__(
        self,
        engine: "Engine",
        calls: list[Call],
        steps: Steps[Any],
        limit: float | None,
        nbytes: int,
        held: object,
    ) -> None:
        self.engine, self.calls, self.steps, self.limit = engine, calls, steps, limit
        self.nbytes, self.held = nbytes, held
        self.handle: Handle | None = None
        self.finished = False
        self.result: Any = None
        self.stream: int | None = None
        self.order: Callable[[], None] | None = None
        """Set for work on a stream: makes the current stream wait for it."""
        # A receive may be posted long before it is needed, so its time runs from the first wait.
        self.since = None if limit is None else time.monotonic()

    def step(self) -> bool:
        """Go as far as it can without waiting; true if it moved. The engine's lock is held."""
        moved = False
        while not self.finished and (self.handle is None or self.handle.done()):
            moved = True
            try:
                self.handle = next(self.steps)
            except StopIteration as stop:
                self.result, self.handle, self.held = stop.value, None, None
                self.finished = True
        return moved

    def wait(self, timeout: float | None = None) -> Any:
        arguments.check_timeout(timeout)
        if timeout is not None:
            self.limit, self.since = timeout, time.monotonic()
        if self.order is not None and (self.finished or self.engine.fault is None):
            self.order()
        elif not self.finished:
            wait_any([self])
        return self.result

    def done(self) -> bool:
        if not self.finished:
            self.since = self.since or time.monotonic()
            self.engine.advance(self)
            if not self.finished:
                self.engine.check_task(self)
        return self.finished


def after(handle: Handle, result: T) -> Steps[T]:
    yield handle
    return result


class Turn:
    """Done when an earlier collective is: they use one channel, one at a time."""

    def __init__(self, task: Task) -> None:
        self.task = task

    def done(self) -> bool:
        if self.task.engine.stream_ordered:
            self.task.step()
        return self.task.finished


def wait_any(works: Sequence[Work[Any]]) -> None:
    """Return once one of them is complete; raise if one fails or its time runs out."""
    tasks = [work for work in works if isinstance(work, Task)]
    if len(tasks) < len(works) or any(task.finished for task in tasks):
        return
    moved_at = checked_at = time.monotonic()
    first = tasks[0]
    for task in tasks:
        task.since = task.since or moved_at
        task.engine.awaited = task
    try:
        while True:
            moved = False
            for task in tasks:
                moved |= task.engine.advance(task)
                if task.finished:
                    return
            others = len(progress.engines) > 1
            if others:
                moved |= progress.advance(but=first.engine)
            now = time.monotonic()
            if moved:
                moved_at = now
            if now - checked_at > CHECK_SECONDS or first.engine.fault is not None:
                checked_at = now
                for task in tasks:
                    task.engine.check_task(task)
            alone = not others and first.engine.pending == 1
            seconds = 5e-3 if alone else min((now - moved_at) / 16 + 1e-5, 2e-3)
            if not moved and not first.engine.sleep_on(first, seconds):
                pause(now - moved_at, first.nbytes)
    except BaseException as error:
        if not isinstance(error, Exception):
            first.engine.task_failed(error, first)
        raise
    finally:
        for task in tasks:
            task.engine.awaited = None
