from anycomm._core.call_log cimport Call

cdef enum Verdict:
    PENDING
    CLEARED       # the call may go to the backend
    PEERS_READY   # and its peers are known to be there, so the backend may block


cdef class Checker:
    cdef readonly bint is_barrier  # no rank passes a collective's check until all have come
    cdef bint records              # it needs `record`

    cdef int record(self, Call call) except -1
    cdef int announce(self, Call call, bint blocking) except -1
    cdef int collective(self, Call call, bint must_meet) except -1
    cdef int message(self, Call call, bint empty) except -1
    cdef int posted(self, Call call) except -1
    cdef bint spin(self, Call call) noexcept
    cdef bint sleep(self, Call call, double seconds, double idle) except -1


cdef class BackgroundChecker(Checker):
    cdef readonly list unsent
    cdef readonly dict verified
    cdef public bint holds_collectives, holds_messages
    cdef public bint backlogged    # the hub is far behind with its reading; set by `flush`
    cdef set connected
    cdef bint holds_first_messages
    cdef Verdict when_held

    cdef int hold(self, Call call) except -1
    cdef int keep_pace(self) except -1
