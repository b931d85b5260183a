"""Which stream a call runs on, and how it is ordered with the caller's.

A blocking call runs on the caller's stream. An asynchronous one runs aside, on the channel's own,
which first waits for the caller's; the `wait` joins them again.
"""

cimport cython
from libc.stdint cimport uint64_t

from anycomm._core.call_log cimport Call
from anycomm._core.view cimport interned


cpdef object capture_error(blocker):
    return RuntimeError(
        f"{blocker} can't be captured in a graph, because the host must wait for the device in it; "
        "make the call before or after the capture"
    )


@cython.final
cdef class Streams:
    """A stream-ordered channel's. `adapter` is that of the communicator's framework.

    A `supervised` backend brings its own `marker`. Its calls may be captured, it minds their
    deadlines and its own connecting, and it needs buffers only in the order of their stream.
    """

    def __init__(self, marker, adapter, device, bint supervised):
        self.marker, self.adapter = marker, adapter
        self.device, self.supervised = interned(device), supervised

    cpdef StreamUse use(self, adapter, bint aside, blocker):
        """Place a call on arrays of `adapter`. `blocker` names it, if it waits for the device."""
        cdef StreamUse use = StreamUse.__new__(StreamUse), latest = self.latest
        use.streams, use.adapter = self, adapter
        use.stream = use.origin = adapter.current_stream(self.device)
        use.capture = self.marker.capture_on(use.origin)
        if use.capture:
            if blocker is not None or not self.supervised:
                raise capture_error(blocker or "a call on this backend")
            self.marker.join_capture(use.origin)
        own = self.marker.stream if aside else None
        if own is None:
            if latest is not None:
                self.follow_latest(use)
            return use
        if latest is not None and latest.capture and not use.capture and self.marker.capture_on(own):
            raise RuntimeError(
                "the communicator's stream is being captured, and the current stream is not; "
                "make asynchronous calls outside the graph once its capture has ended"
            )
        use.aside, use.stream = True, own
        return use

    cdef int follow_latest(self, StreamUse use) except -1:
        """A call sees what earlier ones wrote, whether or not they have been waited for."""
        cdef StreamUse latest = self.latest
        if latest.end.finished:
            self.latest = None
        elif latest.capture == use.capture and latest.end.recording() is None:
            latest.end.order(use.origin)
        return 0


@cython.final
@cython.no_gc
@cython.freelist(16)
cdef class StreamUse:
    """One call's place: `stream`, and the caller's `origin`. `capture` is 0 outside a capture."""

    cdef int start(self) except -1:
        if self.aside:
            self.streams.marker.fork(self.origin)
        return 0

    cdef object finish(self, Call call):
        """All its work has been given. Gives the mark after it, unless nothing could use one."""
        if self.capture:
            self.streams.captured = call
            if not self.aside:
                return None
        mark = self.streams.marker.mark(self.stream)
        if self.aside:
            self.end, self.streams.latest = mark, self
        return mark
