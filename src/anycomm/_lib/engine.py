"""Runs operations. Each is a generator that yields the handles it must wait for.

A blocking call with nothing else in flight on its communicator runs straight on the caller's
thread. Any other becomes a task, which is advanced by whoever waits, and by the progress thread.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from anycomm._control.faults import Fault
from anycomm._device import CPU, Device
from anycomm._lib.group import Condition, Group, abandoned
from anycomm._lib.link import Link
from anycomm._lib.progress import progress
from anycomm._lib.tasks import Steps, T, Task, Turn, after, wait_any
from anycomm._lib.work import Finished, Work
from anycomm._native.recorder import Call
from anycomm._runtime import dump
from anycomm._runtime.monitor import Job
from anycomm.plugin import Handle


class Engine(Group):
    def __init__(self, job: Job, key: int, members: list[int], timeout: float) -> None:
        super().__init__(job, key, members, timeout)
        self.device: Device = CPU
        self.arrays: str | None = None
        """The framework that allocates memory on `device`."""
        self.links: list[Link] = []
        """For the user's messages, and for collectives."""
        self.stream_ordered = False
        self.check_setting: bool | None = None
        self.closing = False
        self._connected: set[tuple[str, int]] = set()
        self.dropped_work = False
        self.lock = threading.RLock()
        self.wanted = False
        self.tasks: list[Task] = []
        self.awaited: Task | None = None
        self.last_collective: Task | None = None
        self.aborter: threading.Thread | None = None

    # Starting work

    def ready(self) -> None:
        """Raise unless a call may start."""
        if self.fault is not None:
            raise self.error()
        if self.current is not None:
            raise RuntimeError(
                f"another thread is in {self.describe(self.current)}; one thread at a time may "
                "use a communicator, so give each its own with split"
            )

    def direct(self, async_op: bool) -> bool:
        """Whether a call runs on the caller's thread."""
        return self.stream_ordered or not (async_op or self.pending)

    def run(
        self, calls: list[Call], steps: Steps[T], timeout: float | None, nbytes: int, held: object
    ) -> T:
        if self.stream_ordered:  # its tasks poll the same library
            self.lock.acquire()
        try:
            self.enter(calls[0], timeout)
            self.calls = calls
            if self.fault is not None:  # its backends may be aborting
                raise self.error()
            while True:
                self.inside = True
                self.finish(next(steps), nbytes)
        except StopIteration as stop:
            self.current = self.calls = None
            self.inside = False
            result: T = stop.value
            return result
        except BaseException as error:
            self.failed(error, (held, steps))
        finally:
            if self.stream_ordered:
                self.lock.release()

    def submit(
        self, calls: list[Call], steps: Steps[Any], timeout: float | None, nbytes: int, held: object
    ) -> Task:
        task = Task(self, calls, steps, timeout, nbytes, held)
        self.wanted = True
        with self.lock:
            self.wanted = False
            self.tasks.append(task)
            self.pending += 1
            try:
                if self.fault is not None:
                    raise self.error()
                task.step()
            except BaseException as error:
                raise self.task_failed(error, task) from error.__cause__
            if task.finished:
                self.tasks.pop()
                self.pending -= 1
            else:
                progress.mind(self)
        return task

    def work(
        self,
        call: Call,
        handle: Handle | None,
        result: Any,
        timeout: float | None,
        nbytes: int,
        held: object,
    ) -> Work[Any]:
        """For a call that only has a handle left to wait for."""
        if handle is None:
            return Finished(result)
        return self.submit([call], after(handle, result), timeout, nbytes, held)

    def on_worker(self, method: Callable[..., Handle | None]) -> Callable[..., Handle | None]:
        return partial(self.links[1].call, method)

    def meeting(self, call: Call, blocking: bool, always: bool = False) -> Steps[bool]:
        """Wait for the other ranks, if this call is to; true if they are all blocking in it."""
        if self.board is not None:
            self.board.arrive(call, blocking)
            yield self.board
            if not self.board.agreed:
                self.differs(call)
            return self.board.blocking
        # NCCL connects at the first call of each kind, and blocks there, out of a deadline's reach.
        first = self.stream_ordered and (call.name, call.root) not in self._connected
        if first:
            self._connected.add((call.name, call.root))
        if self.size > 1 and (always or self.strict or first):
            self.flush()
            yield Condition(self, partial(self.ledger.verified, call))
        return False

    # Advancing tasks

    def foremost(self, focus: Task | None = None) -> Iterator[Task]:
        """The tasks that no unfinished one is ahead of on a stream, and `focus`."""
        busy = set()
        for task in list(self.tasks):
            if task.stream not in busy or task is focus:
                yield task
                if task.stream is not None and not task.finished:
                    busy.add(task.stream)

    def advance(self, focus: Task | None = None) -> bool:
        """Step the tasks, unless another thread is doing so; true if any moved."""
        if not self.lock.acquire(blocking=False):
            return False
        moved, task = False, focus
        try:
            if self.fault is not None:
                self.broke()
                return False
            for task in self.foremost(focus) if self.stream_ordered else self.tasks:
                moved |= task.step()
            if moved:
                self.tasks = [task for task in self.tasks if not task.finished]
                self.pending = len(self.tasks)
            return moved
        except BaseException as error:
            raise self.task_failed(error, task) from error.__cause__
        finally:
            self.lock.release()

    def sleep_on(self, task: Task, seconds: float) -> bool:
        """Sleep until the task can move, if its handle knows how; false if it doesn't."""
        if self.wanted or not self.lock.acquire(blocking=False):
            return False
        try:
            while isinstance(task.handle, Turn):
                task = task.handle.task
            wait = getattr(task.handle, "wait", None)
            if wait is None or self.fault is not None:
                return False
            if wait(seconds):
                task.handle = None
            return True
        except BaseException as error:
            raise self.task_failed(error, task) from error.__cause__
        finally:
            self.lock.release()

    def check_task(self, task: Task) -> None:
        try:
            self.check_calls(list(task.calls), task.since, task.limit)
        except Exception:
            if not task.finished:
                raise

    def check(self) -> None:
        if self.stream_ordered:
            self.advance()
        super().check()

    def drain(self, timeout: float | None = None) -> None:
        for task in list(self.tasks):
            if timeout is not None:
                task.limit, task.since = timeout, self.started or None
            wait_any([task])

    def blocked_in(self) -> list[Call]:
        task = self.awaited
        if task is None and self.stream_ordered:  # the program may be waiting for the device
            task = next(iter(self.tasks), None)
        return list(task.calls) if task and not task.finished else super().blocked_in()

    def unfinished(self) -> list[Call]:
        return [*self.blocked_in(), *(call for task in self.tasks for call in task.calls)]

    # Failing

    def task_failed(self, error: BaseException, task: Task | None) -> BaseException:
        explained = self.explain(error, task.calls[0] if task and task.calls else None)
        self.broke()
        return explained

    def broke(self) -> None:
        """Abort the backends, unless a thread is using them; that thread will when it stops."""
        if self.fault is None or self.fault.kind == "closed" or self.current is not None:
            return
        if self.lock.acquire(blocking=False):
            abandoned.extend(self.tasks)
            self.dropped_work |= any(not (t.calls and t.calls[0].refusal) for t in self.tasks)
            self.tasks, self.pending = [], 0
            self._abort_links()
            self.lock.release()

    def stuck(self, seconds: float) -> None:
        if self.rendezvous and seconds > 0:
            self._abort_links()

    def _abort_links(self) -> None:
        def abort(links: Iterable[Link]) -> None:
            for link in links:
                try:
                    link.end(orderly=False)
                except Exception as error:
                    dump.say(f"anycomm: {self.name} failed to abort: {error!r}")

        with self.news:
            if self.aborter is None and self.links:
                # Aborting may block, and this may be the monitor thread.
                self.aborter = threading.Thread(target=abort, args=(self.links,), daemon=True)
                try:
                    self.aborter.start()
                except RuntimeError:  # no thread can start once the interpreter is exiting
                    self.aborter.run()

    def disown(self) -> None:
        """In a forked child, where nothing may touch the parent's channels."""
        text = "this communicator belongs to the parent process; a forked child can't use it"
        self.fault = Fault("closed", [], text)
        self.news, self.lock = threading.Condition(), threading.RLock()
