"""The errors that communication raises, and how they are told from the program's own."""

import functools
import signal
import traceback
from collections.abc import Iterable
from types import FrameType
from typing import Any

MOST_TEXT = 1 << 16
"""The characters of a traceback or a reason that are sent to other ranks."""


class CommError(Exception):
    """Communication failed. `ranks` are the ranks at fault, relative to the communicator."""

    __module__ = "anycomm"

    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks: tuple[int, ...] = tuple(sorted(ranks))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.ranks)


class MismatchError(CommError):
    """Ranks disagree on the operation, shape, dtype, root or reduction."""

    __module__ = "anycomm"


class CommTimeoutError(CommError, TimeoutError):
    """Ranks did not arrive in time."""

    __module__ = "anycomm"


class PeerLostError(CommError):
    """A rank died or left."""

    __module__ = "anycomm"


class RemoteError(CommError):
    """Another rank raised or aborted. The message holds its traceback."""

    __module__ = "anycomm"


class BackendUnavailableError(CommError):
    """A backend can't be used here. The message holds the reason and the fix."""

    __module__ = "anycomm"


def traceback_of(error: BaseException) -> str:
    return "".join(traceback.format_exception(error)).rstrip()[-MOST_TEXT:]


def is_interruption(error: BaseException) -> bool:
    """Whether it could have been raised anywhere, and so says nothing of the code it came out of.

    Ctrl-C, MemoryError and whatever a signal handler raises are such. They keep their types.
    """
    if isinstance(error, MemoryError) or not isinstance(error, Exception):
        return True
    return any(_is_signal_handler(frame) for frame, _ in traceback.walk_tb(error.__traceback__))


def _is_signal_handler(frame: FrameType) -> bool:
    """A handler is given the frame that it interrupts. If it deletes that, its code tells."""
    for value in frame.f_locals.values():
        last = value[-1] if type(value) is tuple and value else value  # as in `def handler(*_)`
        if last is not None and last is frame.f_back:
            return True
    for handler in map(signal.getsignal, signal.valid_signals()):
        function = handler.func if isinstance(handler, functools.partial) else handler
        if getattr(function, "__code__", None) is frame.f_code:
            return True
    return False
