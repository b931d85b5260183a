"""Orders the exit handlers: the program's, then anycomm's, then those of the backends' libraries.

`atexit` runs the latest first, so by itself it would run them the other way round whenever the
program registers its own before `init`.
"""

import atexit
import contextlib
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

_register = atexit.register  # the real one, whatever `deferring` puts in its place
_due: list[Callable[[], object]] = []
_registered: "weakref.WeakSet[_Last]" = weakref.WeakSet()


class _Last:
    """`atexit` lets go of its handlers once it has run them all, and that is this one's turn."""

    def __init__(self, function: Callable[[], None]) -> None:
        self._function, self._called = function, False

    def __call__(self) -> None:
        self._called = True

    def __del__(self) -> None:
        if self._called:  # else the handlers were only cleared, as in a multiprocessing child
            self._function()


def register_last(function: Callable[[], None]) -> None:
    """It must call `run_deferred`. Registering it again does nothing."""
    if not _registered:
        _registered.add(_register(_Last(function)))  # type: ignore[arg-type]


class _Deferred:
    """Takes a library's handler's place, and equals it so that it can still be unregistered."""

    def __init__(self, handler: "partial[object]", function: object) -> None:
        self._handler, self._function = handler, function

    def __eq__(self, other: object) -> bool:
        return self._function == other

    def __call__(self) -> None:
        _due.append(self._handler)


@contextlib.contextmanager
def deferring() -> Iterator[None]:
    """The handlers that this thread registers meanwhile wait for `run_deferred`."""
    register, threads = atexit.register, {threading.get_ident()}

    def defer(function: Any, /, *args: Any, **keywords: Any) -> Any:
        if threading.get_ident() not in threads:
            return register(function, *args, **keywords)
        register(_Deferred(partial(function, *args, **keywords), function))
        return function

    atexit.register = defer
    try:
        yield
    finally:
        threads.clear()  # a library may have imported the name
        atexit.register = register


def run_deferred() -> None:
    while _due:
        try:
            _due.pop(0)()
        except BaseException:
            traceback.print_exc()
