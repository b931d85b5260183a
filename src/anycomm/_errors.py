"""The errors that communication raises."""

from collections.abc import Iterable
from typing import Any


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
