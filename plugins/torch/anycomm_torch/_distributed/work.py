"""anycomm's Work as torch's, with its futures."""

import atexit
import threading
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

import anycomm

_ZERO = timedelta(0)
_waiters: set[threading.Thread] = set()


def seconds(timeout: timedelta | None) -> float | None:
    """torch says "the group's own timeout" with zero or a negative one."""
    return None if timeout is None or timeout <= _ZERO else timeout.total_seconds()


class TorchWork(dist.Work):  # type: ignore[misc]
    """`finish` runs once, after all of `works`, and puts the results into `tensors`."""

    def __init__(
        self,
        tensors: Sequence[Any] = (),
        works: Sequence[Any] = (),
        finish: Callable[[], None] | None = None,
        *,
        local: bool = True,
        source: int | None = None,
    ) -> None:
        super().__init__()
        self._tensors = list(tensors)
        self._works = works
        self._finish = finish
        self._local = local
        self._source = source
        self._error: anycomm.CommError | None = None
        self._future: Any = None
        self._lock = threading.Lock()

    def wait(self, timeout: timedelta | None = None) -> bool:
        if self._works:
            try:
                for work in self._works:
                    work.wait(timeout=seconds(timeout))
            except anycomm.CommError as error:
                self._error = error
                raise
            with self._lock:
                if self._finish is not None:
                    self._finish()
                self._works, self._finish = (), None
        return True

    def synchronize(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        try:
            return all(work.done() for work in self._works) and self.wait()
        except (
            anycomm.CommError
        ) as error:  # as in torch, failed work is complete, and `wait` raises
            self._error = error
            return True

    def is_success(self) -> bool:
        return self._error is None

    def exception(self) -> anycomm.CommError | None:
        return self._error

    def result(self) -> list[Any]:
        self.wait()
        return self._tensors

    def source_rank(self) -> int:
        if self._source is None:
            raise ValueError("only the work of a receive has a source rank")
        return self._source

    _source_rank = source_rank

    def get_future(self) -> Any:
        if self._future is None:
            # DDP waits for its futures in C++, which hides the error's type and ignores Ctrl-C.
            # On one host the copying needs this core anyway, so there is no overlap to lose.
            if self._local and torch._C._current_graph_task_id() != -1:
                self.wait()
            self._future = self._new_future()
        return self._future

    def _new_future(self) -> Any:
        future = torch.futures.Future()
        if self.is_completed() and self._error is None:
            future.set_result(self._tensors)
            return future
        # Only an error raised in a callback marks a future as failed for C++ as well.
        outcome = future.then(lambda _: self.result())
        waiter = threading.Thread(
            target=_run_callbacks, args=(future,), name="anycomm-future", daemon=True
        )
        _waiters.add(waiter)
        waiter.start()
        return outcome


def _run_callbacks(future: Any) -> None:
    """Run the callbacks. Each future has a thread, since a callback may wait for another future."""
    try:
        future.set_result(None)
    finally:
        _waiters.discard(threading.current_thread())


@atexit.register
def _join_waiters() -> None:
    # A thread that is inside torch while the interpreter is ending aborts the process.
    limit = time.monotonic() + 1
    for waiter in list(_waiters):
        waiter.join(max(0.0, limit - time.monotonic()))


DONE = TorchWork()
"""What a blocking call gives: torch calls `wait` on it and nothing more."""
