"""The handle that asynchronous calls give."""

from abc import ABC, abstractmethod
from collections.abc import Generator
from typing import Any, Generic, TypeVar

Result = TypeVar("Result", covariant=True)


class Work(ABC, Generic[Result]):
    """A call in flight. It goes on, and keeps its arrays alive, even if this handle is dropped."""

    __module__ = "anycomm"
    __slots__ = ()

    @abstractmethod
    def wait(self, timeout: float | None = None) -> Result:
        """Give what the blocking call would. May be repeated.

        On a stream-ordered backend it only orders the current stream after the work.
        """

    @abstractmethod
    def done(self) -> bool:
        """Whether the work is complete, without blocking. Raises if it has failed."""

    def __await__(self) -> Generator[Any, None, Result]:
        """As `wait`, without blocking asyncio's loop. It goes on if the task is cancelled."""
        import asyncio  # slow to import; anycomm's own works need no thread

        return asyncio.to_thread(self.wait).__await__()
