"""One backend instance as the core drives it, whether it polls, blocks or enqueues."""

from collections.abc import Callable, Sequence
from typing import Any

from anycomm._runtime.workers import Countdown, Workers
from anycomm.plugin import Backend, Handle, Transfer


class Link:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.enqueued: list[Handle] = []
        """A stream-ordered backend's handles. Later work needn't wait for them on the host."""
        self._workers = Workers() if backend.blocking else None

    def post(
        self, sends: Sequence[Transfer], recvs: Sequence[Transfer], stream: int, inline: bool
    ) -> Handle | None:
        """`inline` says that the peers are there, and that this thread has nothing else to do."""
        post = self.backend.post
        count = len(sends) + len(recvs)
        if not count:
            return None
        if self._workers is None or (inline and count == 1):
            return self._note(post(sends, recvs, stream))
        countdown = Countdown(count)
        for recv in recvs:
            self._workers.submit(("from", recv[1]), (countdown, post, ((), (recv,), stream)))
        for send in sends:
            self._workers.submit(("to", send[1]), (countdown, post, ((send,), (), stream)))
        return countdown

    def call(self, method: Callable[..., Handle | None], *arguments: Any) -> Handle | None:
        """Run a native collective, whose last argument is `block`."""
        if self._workers is None or arguments[-1]:
            return self._note(method(*arguments))
        countdown = Countdown(1)
        self._workers.submit("collective", (countdown, method, arguments))
        return countdown

    def _note(self, handle: Handle | None) -> Handle | None:
        if handle is None or not self.backend.stream_ordered:
            return handle
        self.enqueued.append(handle)
        return None

    def end(self, orderly: bool) -> None:
        try:
            (self.backend.close if orderly else self.backend.abort)()
        finally:
            if self._workers:
                self._workers.stop(0.25)
