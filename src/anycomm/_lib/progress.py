"""The thread that advances tasks while the program does something else."""

import contextlib
import threading
import time
from typing import TYPE_CHECKING

from anycomm._native.fast import pause

if TYPE_CHECKING:
    from anycomm._lib.engine import Engine

CHECK_SECONDS = 0.05


class Progress:
    NAP_SECONDS = 1e-3
    LINGER_NAPS = 100  # waking it costs more than a small message, so it stays up a while

    def __init__(self) -> None:
        self.engines: dict[Engine, None] = {}
        self._awake = threading.Event()
        self._thread: threading.Thread | None = None

    def mind(self, engine: "Engine") -> None:
        self.engines[engine] = None
        if not self._awake.is_set():
            self._awake.set()
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="anycomm", daemon=True)
                with contextlib.suppress(RuntimeError):  # exiting; close advances the work
                    self._thread.start()

    def advance(self, but: "Engine | None" = None, check: bool = False) -> bool:
        moved = False
        for engine in list(self.engines):
            if engine is but:
                continue
            raised = engine.raised
            try:
                moved |= engine.advance()
                if check and engine.awaited is None:
                    for task in engine.foremost():
                        engine.check_task(task)
            except Exception:
                engine.raised = raised  # it is the communicator's fault now, for a later call
            if not engine.pending and engine.lock.acquire(blocking=False):
                if not engine.pending:
                    self.engines.pop(engine, None)
                engine.lock.release()
        return moved

    def _run(self) -> None:
        naps, moved_at, checked_at = 0, 0.0, 0.0
        while True:
            now = time.monotonic()
            check = now - checked_at > CHECK_SECONDS
            checked_at = now if check else checked_at
            moved = self.advance(check=check)
            took = time.monotonic() - now
            if moved or not naps:
                moved_at = now
            naps = 1 if self.engines else naps + 1
            if naps > self.LINGER_NAPS:
                self._awake.clear()
                if self.engines:
                    self._awake.set()
                self._awake.wait()
                naps = 0
            elif self.engines and took > 1e-4 and now - moved_at < 0.5:
                pause(0, 0)  # a slow poll was moving data
            else:
                time.sleep(self.NAP_SECONDS if now - moved_at < 0.1 else 4 * self.NAP_SECONDS)


progress = Progress()
