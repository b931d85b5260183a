"""Messages with tags, and receives from any rank. A communicator's messages have neither.

Tag 0 is a plain message. Any other tag travels on a second communicator, as a header and then the
data. Only while a receive can't be posted, for want of a sender or a header, is anything polled.
"""

import itertools
import threading
import time
from collections import Counter, deque
from typing import Any

import numpy as np

import anycomm
from anycomm_torch._arrays import DTYPES
from anycomm_torch._distributed.errors import InvalidArgument, SizeMismatch
from anycomm_torch._distributed.tensors import numpy_dtype

_DTYPES = list(DTYPES)


class Message:
    """A send or a receive. The peer of a receive from any rank is None until it is matched."""

    def __init__(self, channel: Any, array: Any, peer: int | None) -> None:
        self.channel, self.array, self.peer = channel, array, peer
        # The holder of the mailbox's lock writes these.
        self.request: Any = None
        self.expectation: Any = None
        self.origin: Any = None
        self.number = 0
        self.early: Any = None  # the array into which its data came, before it was posted

    def match(self, peer: int, request: Any, early: Any = None) -> None:
        self.peer, self.early, self.request = peer, early, request
        if self.expectation is not None:
            self.expectation.meet()

    def done(self) -> bool:
        if self.request is None:
            self.channel.check_open()
        return self.request is not None and self.channel.is_done(self.request)

    def wait(self, seconds: float | None) -> None:
        if self.request is None:
            start = time.monotonic()
            self.expectation.watch(seconds or 0)
            seconds = seconds and max(seconds - (time.monotonic() - start), 1e-3)
        self.request.wait(seconds)
        early, self.early = self.early, None
        if early is None:
            return
        if early.dtype != self.array.dtype or len(early) != len(self.array):
            self.early, sender = early, self.peer or 0
            call = self.origin.describe(())
            raise SizeMismatch(f"rank {sender} sent {_describe(early)} to {call}", [sender])
        self.array[...] = early


def _describe(array: Any) -> str:
    return f"{array.dtype.type.__name__}[{len(array)}]"


class Mailbox:
    """Any thread may use it. Receives match in the order in which they were posted."""

    def __init__(self, plain: anycomm.Communicator, embedded: Any) -> None:
        tagged = plain._lifecycle.companion()
        self._plain, self._embedded, self.tagged = plain, embedded, tagged
        self._tagged: Any = tagged._lifecycle.embed()
        self._lock = threading.Lock()
        self._numbers = itertools.count()
        # With tag 0: a receive from any rank that has no sender yet, and those behind it.
        self._held: deque[Message] = deque()
        # With other tags. None stands for any rank.
        self._waiting: dict[tuple[int | None, int], deque[Message]] = {}
        self._wanted: Counter[int | None] = Counter()  # how many of those name each rank
        self._headers: dict[int, tuple[Any, Any]] = {}  # the receive of each peer's next header
        self._early: dict[int, deque[tuple[int, Any, Any]]] = {}  # unclaimed messages, by tag

    def calls_made(self) -> int:
        return int(self._tagged.calls_made()) // 2

    def send(self, array: Any, peer: int, tag: int) -> Message:
        channel = self._channel(tag)
        message = Message(channel, array, peer)
        if not tag:
            message.request = channel.message(True, array, peer)
            return message
        origin = channel.here(f"send({_describe(array)}, dst={peer}, tag={tag})")
        header = np.array([tag, len(array), _DTYPES.index(array.dtype.type.__name__)], np.int64)
        with self._lock:
            channel.message(True, header, peer, origin)
            message.request = channel.message(True, array, peer, origin)
        return message

    def receive(self, array: Any, peer: int | None, tag: int) -> Message:
        channel, size = self._channel(tag), self._plain.size
        message = Message(channel, array, peer)
        if not tag and peer is not None and not self._held:
            message.request = channel.message(False, array, peer)
            return message
        if peer is not None and not 0 <= peer < size:
            raise InvalidArgument(f"src={peer} is not a rank of this group: use 0 to {size - 1}")
        named = "any" if peer is None else peer
        message.origin = channel.here(f"recv({_describe(array)}, src={named}, tag={tag})")
        peers = list(range(size)) if peer is None else [peer]
        message.expectation = channel.expect(peers, message.origin)
        with self._lock:
            if not tag:
                self._held.append(message)
            elif not self._claim(message, tag):
                message.number = next(self._numbers)
                self._waiting.setdefault((peer, tag), deque()).append(message)
                self._wanted[peer] += 1
            self._match()
        return message

    def _channel(self, tag: int) -> Any:
        if tag < 0:
            raise InvalidArgument(f"a tag can't be negative; got {tag}")
        return self._tagged if tag else self._embedded

    def poll(self) -> None:
        if self._lock.acquire(blocking=False):
            try:
                self._match()
            except anycomm.CommError:  # each wait finds that out for itself
                self.stop()
            finally:
                self._lock.release()

    def stop(self) -> None:
        self._embedded.stop_polling(self.poll)

    def _match(self) -> None:
        while self._held:
            first = self._held[0]
            peer = self._plain.probe(block=False) if first.peer is None else first.peer
            if peer is None:
                break
            first.match(peer, self._embedded.message(False, first.array, peer, first.origin))
            self._held.popleft()
        while self._waiting and (arrived := self._arrived_headers()):
            for peer in arrived:
                self._deliver(peer, *self._headers.pop(peer)[1].tolist())
        if self._held or self._waiting:
            self._embedded.keep_polling(self.poll)
        else:
            self.stop()

    def _arrived_headers(self) -> list[int]:
        for wanted in self._wanted:
            peer = self.tagged.probe(block=False) if wanted is None else wanted
            if peer is not None and peer not in self._headers:
                origin = next(q[0].origin for (of, _), q in self._waiting.items() if of == wanted)
                header = np.empty(3, np.int64)
                self._headers[peer] = self._tagged.message(False, header, peer, origin), header
        return [peer for peer, (work, _) in self._headers.items() if self._tagged.is_done(work)]

    def _deliver(self, peer: int, tag: int, length: int, dtype: int) -> None:
        """Receive the data that follows a header: into the first receive that wants it, if any."""
        keys = [key for key in ((peer, tag), (None, tag)) if key in self._waiting]
        if not keys:
            array = np.empty(length, numpy_dtype(_DTYPES[dtype]))
            request = self._tagged.message(False, array, peer)
            self._early.setdefault(tag, deque()).append((peer, request, array))
            return
        key = min(keys, key=lambda key: self._waiting[key][0].number)
        message = self._waiting[key].popleft()
        if not self._waiting[key]:
            del self._waiting[key]
        self._wanted[key[0]] -= 1
        if not self._wanted[key[0]]:
            del self._wanted[key[0]]
        message.match(peer, self._tagged.message(False, message.array, peer, message.origin))

    def _claim(self, message: Message, tag: int) -> bool:
        """Give a receive the oldest unclaimed message that it takes, if there is one."""
        unclaimed = self._early.get(tag, deque())
        for index, (peer, request, array) in enumerate(unclaimed):
            if message.peer in (None, peer):
                message.match(peer, request, array)
                del unclaimed[index]
                if not unclaimed:
                    del self._early[tag]
                return True
        return False
