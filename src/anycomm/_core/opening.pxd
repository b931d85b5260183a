cimport cython
from libc.stdint cimport int64_t, uint32_t, uint64_t

from anycomm._core.buffer cimport Buffer
from anycomm._core.call_log cimport Call
from anycomm._core.drivers cimport Arguments, Route
from anycomm._core.frames cimport Link
from anycomm._core.operations cimport Operation
from anycomm._core.steps cimport Steps

cdef enum Part:
    SLOTS
    BODIES
    MERGE

# Consecutive destinations, by their places in `Opening.destinations`.
cdef struct Run:
    int start, stop


@cython.final
cdef class Hop:
    cdef Link link
    cdef int peer
    cdef bint sends, receives, peer_is_first, replaces
    cdef Run sent, kept


@cython.final
cdef class Opening(Steps):
    # Set at start-up.
    cdef list hops
    cdef list destinations, sources  # ranks in the order of the rows, and within a row
    cdef list places                 # of each rank among the destinations
    cdef int rank, size, rounds
    cdef bint carries, destinations_in_order, sources_in_order
    cdef Buffer outgoing, incoming, body
    cdef Buffer scratch, spare
    # Of the collective that is running.
    cdef Operation op
    cdef Arguments given
    cdef Arguments *origin           # in its request, if it has a call
    cdef Call call
    cdef uint64_t signature
    cdef uint32_t flags
    cdef Py_ssize_t hop              # the index of the current one
    cdef Part part                   # of that hop, which comes next
    cdef bint carrying
    cdef Run wanted                  # the destinations that get a result
    cdef Run held                    # those that this rank holds rows for
    cdef const char *rows
    cdef size_t row_bytes

    cdef bint can_carry(self, Operation op, Route *route, int64_t nbytes) noexcept
    cdef int start(self, Operation op, Arguments *given, Call call) except -1
    cdef object swap_slots(self, Hop hop)
    cdef object swap_bodies(self, Hop hop)
    cdef int finish(self) except -1
    cdef inline int count_rows(self, Run run) noexcept
    cdef inline const char *first_row(self, Run run) noexcept
    cdef int load(self) except -1
    cdef int merge(self, Hop hop, bint last) except -1
    cdef int store(self) except -1
