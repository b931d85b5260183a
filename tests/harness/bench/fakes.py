"""Backends with one known flaw each. They move their data over `shm`."""

import time

from anycomm.plugin import Backend, BackendInfo, register
from anycomm.plugin._registry import registry

DELAY = 0.01
LINK_DELAY = 0.05


class Then:
    """A handle that is done once another is, and not before a moment; then it runs an action."""

    def __init__(self, handle, moment=0.0, action=lambda: None):
        self.handle, self.moment, self.action = handle, moment, action

    def done(self):
        if self.handle is not None and not self.handle.done():
            return False
        self.handle = None
        if time.monotonic() < self.moment:
            return False
        self.action()
        return True


class Plain(Backend):
    posts = None
    """A list, to have each post's channel and size noted in it."""

    def __init__(self, rank, size, device, bootstrap):
        super().__init__(rank, size, device, bootstrap)
        self.inner = registry().backend("shm").factory()(rank, size, device, bootstrap)

    def post(self, sends, recvs, stream):
        if Plain.posts is not None:
            Plain.posts += [(id(self), buffer.nbytes) for buffer, _ in sends]
        return self.inner.post(sends, recvs, stream)

    def close(self):
        self.inner.close()

    def abort(self):
        self.inner.abort()


class Lagging(Plain):
    """Returns at once, and finishes later."""

    def post(self, sends, recvs, stream):
        return Then(super().post(sends, recvs, stream), time.monotonic() + DELAY)


class Corrupting(Plain):
    """On the last rank, overwrites one byte of each message of 2 KiB or more."""

    def post(self, sends, recvs, stream):
        def damage():
            for buffer, _ in recvs:
                if buffer.nbytes >= 2048 and self.rank == self.size - 1:
                    memoryview(buffer)[2047] = 0x7B  # not the last, which may be padding

        return Then(super().post(sends, recvs, stream), action=damage)


class SlowLink(Plain):
    def post(self, sends, recvs, stream):
        if self.rank == 1 and any(peer == 2 for _, peer in sends):
            time.sleep(LINK_DELAY)
        return super().post(sends, recvs, stream)


class Failing(Plain):
    def post(self, sends, recvs, stream):
        if self.rank == 1 and any(buffer.nbytes >= 2048 for buffer, _ in sends):
            raise OSError("the cable fell out")
        return super().post(sends, recvs, stream)


def install():
    for kind in (Plain, Lagging, Corrupting, SlowLink, Failing):
        register(BackendInfo(kind.__name__.lower(), 1, lambda kind=kind: kind, one_host=True))
