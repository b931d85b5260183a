# cython: binding=True
"""Calls in flight as torch's Work, with its futures."""

import atexit
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch._C._dynamo.eval_frame import set_eval_frame

import anycomm
from anycomm_torch._distributed.errors import as_runtime_error
from anycomm_torch._distributed.tensors import copy_back, is_called_from

if TYPE_CHECKING:
    from anycomm_torch._distributed.calls import Calls
    from anycomm_torch._distributed.mailbox import Message

_ZERO = timedelta(0)
_waiters: set[threading.Thread] = set()


def seconds(timeout: timedelta | None) -> float | None:
    """torch says "the group's own timeout" with zero or a negative one."""
    return None if timeout is None or timeout <= _ZERO else timeout.total_seconds()


class TorchWork(dist.Work):  # type: ignore[misc]
    """By itself, work that is complete. `outputs` is a tensor, or nested lists of them."""

    outputs: Any = ()
    _finished = True
    _error: anycomm.CommError | None = None
    _future: Any = None
    _at_end: Callable[[], None] | None = None

    def _wait(self, seconds: float | None) -> None:
        raise NotImplementedError

    def _done(self) -> bool:
        raise NotImplementedError

    def at_end(self, callback: Callable[[], None]) -> None:
        """Call back when it is first seen to have finished."""
        if self._finished:
            callback()
        else:
            self._at_end = callback

    def wait(self, timeout: timedelta | None = None) -> bool:
        if self._finished:
            return True
        compiler = set_eval_frame(None)  # or torch.compile would compile what this calls
        try:
            self._wait(seconds(timeout))
        except anycomm.CommError as error:
            self._error = as_runtime_error(error)
            raise
        finally:
            set_eval_frame(compiler)
        self._finished, self._error = True, None
        if self._at_end is not None and (callback := self.__dict__.pop("_at_end", None)):
            callback()
        return True

    def synchronize(self) -> None:
        self.wait()

    def block_current_stream(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        try:
            return self._finished or (self._done() and self.wait())
        except anycomm.CommError as error:  # as in torch, it is complete, and `wait` raises
            self._error = as_runtime_error(error)
            return True

    def is_success(self) -> bool:
        return self._error is None

    def exception(self) -> anycomm.CommError | None:
        return self._error

    def result(self) -> list[Any]:
        self.wait()
        if isinstance(self.outputs, torch.Tensor):
            return [self.outputs]
        return [t for item in self.outputs for t in (item if type(item) is list else [item])]

    def source_rank(self) -> int:
        raise ValueError("only the work of a receive has a source rank")

    def _source_rank(self) -> int:
        return self.source_rank()

    def get_future(self) -> Any:
        if self._future is None:
            self._future = self._new_future()
        return self._future

    def _new_future(self) -> Any:
        if self.is_completed() and self._error is None:
            future = torch.futures.Future()
            future.set_result(self.result())
            return future
        trigger, future = self._future_on_trigger()
        waiter = threading.Thread(
            target=_run_callbacks, args=(trigger,), name="anycomm-future", daemon=True
        )
        _waiters.add(waiter)
        waiter.start()
        return future

    def _future_on_trigger(self) -> tuple[Any, Any]:
        """Only an error raised in a callback marks a future as failed for C++ as well."""
        trigger = torch.futures.Future()
        return trigger, trigger.then(lambda _: self.result())


class CollectiveWork(TorchWork):
    """`errors` gets those that the requests find without breaking the group."""

    def __init__(
        self, group: "Calls", outputs: Any, requests: Sequence[Any], errors: list[anycomm.CommError]
    ) -> None:
        dist.Work.__init__(self)
        self._group, self.outputs, self._requests, self._errors = group, outputs, requests, errors
        self._finished = False

    def _wait(self, seconds: float | None) -> None:
        for request in self._requests:
            if seconds is None:
                request.wait()
            else:
                self._group.embedded.wait_within(request, seconds)
        if self._errors:
            raise self._errors[0]

    def _done(self) -> bool:
        return not self._requests or bool(self._requests[-1].done())

    def _new_future(self) -> Any:
        if torch._C._current_graph_task_id() != -1:
            if is_called_from(torch.autograd.graph):  # so by DDP itself, and not by a hook
                if self._group.overlaps and not self.is_completed():
                    return self._future_after_backward()
                self.wait()
            elif self._group.on_one_host:
                # A hook's callbacks may make collectives, which keep their order only this way.
                self.wait()
        return super()._new_future()

    def _future_after_backward(self) -> Any:
        """DDP waits for its futures in C++, which hides an error's type and ignores Ctrl-C. So the
        backward pass waits first. It has no callbacks that block, so any thread may complete it."""
        trigger, future = self._future_on_trigger()
        embedded, triggers = self._group.embedded, [trigger]

        def complete() -> None:
            embedded.stop_polling(poll)
            with suppress(IndexError):
                triggers.pop().set_result(None)

        def poll() -> None:
            if self.is_completed():
                complete()

        def wait() -> None:
            embedded.stop_polling(poll)
            try:
                self.wait()
            except BaseException:
                embedded.keep_polling(poll)
                raise
            complete()

        embedded.keep_polling(poll)
        torch.autograd.Variable._execution_engine.queue_callback(wait)
        return future


class MessageWork(TorchWork):
    def __init__(self, tensor: Any, message: "Message", copies: list[Any] | None) -> None:
        """`copies` is None for a send."""
        dist.Work.__init__(self)
        self.outputs, self._message, self._copies, self._finished = tensor, message, copies, False

    def _wait(self, seconds: float | None) -> None:
        self._message.wait(seconds)
        if self._copies:
            copy_back(self._copies)

    def _done(self) -> bool:
        return self._message.done()

    def source_rank(self) -> int:
        if self._copies is None:
            return super().source_rank()
        return -1 if self._message.peer is None else self._message.peer


def _run_callbacks(trigger: Any) -> None:
    """Each future has a thread, since a callback may wait for another future."""
    try:
        trigger.set_result(None)
    finally:
        _waiters.discard(threading.current_thread())


@atexit.register
def _join_waiters() -> None:
    # A thread that is inside torch while the interpreter is ending aborts the process.
    limit = time.monotonic() + 1
    for waiter in list(_waiters):
        waiter.join(max(0.0, limit - time.monotonic()))


DONE = TorchWork()
"""What torch's own blocking functions get: they call `wait` on it and nothing more."""
