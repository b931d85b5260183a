cimport cython
from libc.stdint cimport uint64_t

from anycomm._core.call_log cimport Call

cdef class StreamUse


@cython.final
cdef class Streams:
    cdef readonly object marker, adapter, device
    cdef readonly bint supervised
    # Written by any calling thread, under the GIL.
    cdef StreamUse latest      # of the asynchronous calls
    cdef object memory         # of the latest call that needed no copies
    cdef public Call captured  # the latest call to go into a graph

    cpdef StreamUse use(self, adapter, bint aside, blocker)
    cdef int follow_latest(self, StreamUse use) except -1


@cython.final
cdef class StreamUse:
    cdef Streams streams
    cdef readonly object adapter, origin, stream
    cdef readonly uint64_t capture
    cdef readonly bint aside
    cdef public list others  # the adapters of any arrays that are another framework's
    cdef bint settles        # the call is over only once the device has run it
    cdef bint deferrable     # nothing is enqueued after the backend's work, so that may come late
    cdef object end          # the mark that follows an asynchronous call

    cdef int start(self) except -1
    cdef object finish(self, Call call)


cpdef object capture_error(blocker)
