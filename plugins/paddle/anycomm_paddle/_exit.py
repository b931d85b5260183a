"""Keeps Paddle working until the communicators have closed at exit.

After Paddle's own exit handlers, making a tensor crashes. anycomm holds back the handlers that are
registered during `init`, so those of a Paddle that was imported earlier are registered again.
"""

import atexit
import functools
from collections.abc import Callable


class _Collector:
    """`atexit` can't list its handlers, but `unregister` compares each with its argument."""

    def __init__(self) -> None:
        self.found: list[Callable[[], object]] = []

    def __eq__(self, handler: object) -> bool:
        module = getattr(handler, "__module__", None) or ""
        if callable(handler) and (handler is _newest or module.startswith("paddle.base.")):
            self.found.append(handler)
            return True
        return False


def _newest() -> None:
    """Shows which end of the list is which: that differs between versions of Python."""


@functools.cache
def register_handlers_again() -> None:
    atexit.register(_newest)
    atexit.unregister(collector := _Collector())  # type: ignore[arg-type]
    for handler in collector.found[:: -1 if collector.found[0] is _newest else 1]:
        atexit.register(handler)
