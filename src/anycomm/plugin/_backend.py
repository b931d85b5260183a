"""What a backend implements, and what the core gives it."""

import math
import mmap
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Sequence
from typing import Any, Protocol, Self, TypeVar

from anycomm._core.buffer import Buffer
from anycomm._device import Device

Transfer = tuple[Buffer, int]
"""A message's memory and the peer's rank."""


class Handle(Protocol):
    """Work in flight.

    A handle may also have `wait(seconds) -> bool`, which is `done` after sleeping, without the
    GIL, for at most that long. The core then calls it where it would poll and sleep.
    """

    def done(self) -> bool:
        """Make progress without blocking. Raises if the work failed; never called after True."""


_Result = TypeVar("_Result")
Stepping = Generator[Handle | None, None, _Result]
"""Steps in Python, for the core's own use: a generator that yields each handle to wait for."""


class Bootstrap(Protocol):
    """Start-up services among the ranks of one channel. Its waits have the user's deadline."""

    @property
    def one_host(self) -> bool:
        """Whether all the ranks can share memory."""

    @property
    def address(self) -> str:
        """The IP address at which the other ranks reach this one: loopback on one host."""

    @property
    def interface(self) -> str:
        """The name of the network interface that has `address`."""

    def all_gather(self, data: bytes) -> list[bytes]:
        """Every rank's `data`, in rank order. Collective; at most 64 KiB a rank."""

    def shared_memory(self, nbytes: int) -> mmap.mmap:
        """One zeroed, nameless mapping that all the ranks share. Collective; needs `one_host`."""


class Backend(ABC):
    """One channel between `size` ranks. Messages on different instances never match.

    Only `post` is required. All ranks construct an instance together. The core calls it from one
    thread at a time, though not always the same one, and keeps every buffer alive until its work
    is done. An exception from any method breaks the communicator.
    """

    blocking = False
    """True if the library can only block. Methods then return None, when their work is complete,
    and the core calls them on worker threads. `post` gets one transfer a call, and calls for
    different peers or directions run at once."""

    stream_ordered = False
    """True if, as in NCCL, work is only enqueued on `stream`, and runs in the order posted."""

    max_wait = math.inf
    """The seconds after which the library gives up on a peer, if it can't be told otherwise. The
    core then waits for the peers itself before each call."""

    arrays: str | None = None
    """The array adapter that allocates and copies this backend's device memory."""

    receive: Callable[[Buffer, int], object] | None = None
    """A blocking `receive(buffer, peer)`, if that is quicker than `post`. The core may call it for
    a small message in host memory whose sender is known to be posting it."""

    def __init__(self, rank: int, size: int, device: Device, bootstrap: Bootstrap) -> None:
        self.rank = rank
        self.size = size
        self.device = device

    @abstractmethod
    def post(
        self, sends: Sequence[Transfer], recvs: Sequence[Transfer], stream: int
    ) -> Handle | None:
        """Start a batch of transfers; give a handle, or None if they are complete.

        Messages from one rank to another match in the order posted. A send is complete once its
        buffer may be reused. Buffers are uint8 and never empty, and the peer is never this rank.
        Several batches may be in flight. `stream` is 0 for host memory.
        """

    def expect(self, buffer: Buffer, peer: int) -> Callable[[], object] | None:
        """Start a receive without waiting, and give a function that blocks until it is complete.

        The core may try this on a `blocking` backend before the sender has come, and uses `post`
        if it gives None. If the sender's call turns out to differ, nothing is sent.
        """
        return None

    def close(self) -> None:  # noqa: B027
        """Release everything. No work is in flight; every rank is closing, or is long overdue."""

    def abort(self) -> bool | None:  # noqa: B027
        """Called in place of `close` if work is in flight or has failed: wait for no peer.

        Only a `blocking` backend may have another thread inside it at the time. Give True if
        nothing will read or write a buffer again: `rebuild` can then free those of failed calls.
        """

    def addresses(self, device: Device) -> bool:
        """Whether buffers may be in that device's memory. The core stages any others."""
        return device == self.device

    def split(self, color: int | None, rank: int, size: int, bootstrap: Bootstrap) -> Self | None:
        """A channel among the ranks that give this `color`, in which this one is `rank` of `size`.

        Every rank of this channel calls it. Colors are small and not negative; None gives None.
        """
        return None if color is None else type(self)(rank, size, self.device, bootstrap)

    def supports(self, op: str, dtype: str, reduction: str | None, nbytes: int) -> bool:
        """Whether to call the method named `op`, in place of the core's algorithm on `post`.

        The answer must be the same on every rank and at every call. `nbytes` is the size of the
        call's largest buffer on any rank. Data that is only moved is uint8. Reductions never come
        as bool or complex, and `avg`, if refused, is offered again as `sum`.
        """
        return False

    # The native collectives. One runs at a time on a channel, with at least two ranks and no
    # empty buffer. `x` is only read, unless `out` overlaps it in the way each method names.
    # `block` is the same on every rank, and true when all are known to be making this call now,
    # so that a method may use its library's blocking form.

    def barrier(self, stream: int, block: bool) -> Handle | None:
        raise NotImplementedError

    def all_gather(self, x: Buffer, out: Buffer, stream: int, block: bool) -> Handle | None:
        """`x` may be this rank's row of `out`."""
        raise NotImplementedError

    def all_to_all(self, x: Buffer, out: Buffer, stream: int, block: bool) -> Handle | None:
        raise NotImplementedError

    def broadcast(self, x: Buffer, root: int, stream: int, block: bool) -> Handle | None:
        raise NotImplementedError

    def gather(
        self, x: Buffer, out: Buffer | None, root: int, stream: int, block: bool
    ) -> Handle | None:
        """`out` is None except on the root."""
        raise NotImplementedError

    def scatter(
        self, x: Buffer | None, out: Buffer, root: int, stream: int, block: bool
    ) -> Handle | None:
        """`x` is None except on the root."""
        raise NotImplementedError

    def all_reduce(
        self, x: Buffer, out: Buffer, reduction: str, stream: int, block: bool
    ) -> Handle | None:
        """`out` may have the address of `x`, on some ranks or all. All must get the same bits."""
        raise NotImplementedError

    def reduce_scatter(
        self, x: Buffer, out: Buffer, reduction: str, stream: int, block: bool
    ) -> Handle | None:
        """`out` may be this rank's row of `x`."""
        raise NotImplementedError

    def reduce(
        self, x: Buffer, out: Buffer | None, reduction: str, root: int, stream: int, block: bool
    ) -> Handle | None:
        """`out` is None except on the root, where it may have the address of `x`."""
        raise NotImplementedError

    def baseline(
        self, op: str, x: Any, out: Buffer | None, reduction: str, root: int
    ) -> Callable[[], object] | None:
        """The blocking call that an expert would make straight on the library, for benchmarks.

        `op` is a collective above, `"send"` or `"recv"` with `root` as the peer, `"sendrecv"` for
        a shift to the next rank, or an object call, for which `x` is the object. Buffers have
        their real dtype. Device work goes on the library's current stream. All ranks ask together,
        and all get None if the library has no such call.
        """
        return None
