"""A time limit for the polls of torch's store."""

import time

_LONGEST_STEP = 1.0


class Deadline:
    """Poll it often: a long gap counts as a second, since the process was probably suspended."""

    def __init__(self, seconds: float) -> None:
        self._left, self._polled = seconds, time.monotonic()

    def passed(self) -> bool:
        before, self._polled = self._polled, time.monotonic()
        self._left -= min(self._polled - before, _LONGEST_STEP)
        return self._left <= 0
