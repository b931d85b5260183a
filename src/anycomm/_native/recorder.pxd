cimport cython
from libc.stdint cimport int64_t, uint64_t

cdef extern from "board.h" nogil:
    ctypedef struct Bell:
        pass
    ctypedef struct Counts:
        uint64_t offered
    ctypedef struct CBoard "Board":
        int rank, size, agreed, blocking
        Bell *bell
        Counts *counts
    ctypedef struct Watch:
        CBoard *board
        int peer
        uint64_t accepted

# In the order of OPS.
cdef enum:
    BARRIER, ALL_GATHER, ALL_TO_ALL, BROADCAST, ALL_REDUCE, REDUCE_SCATTER, GATHER, SCATTER, REDUCE
    SEND, RECV, SEND_OBJECT, RECV_OBJECT, ALL_GATHER_OBJECT

cdef enum:
    INLINE_DIMS = 4


@cython.final
cdef class Call:
    cdef readonly int op, peer, root
    cdef int code, reduction, ndim, instruction
    cdef int64_t[INLINE_DIMS] dims
    cdef tuple long_shape
    cdef object site
    cdef readonly uint64_t signature, number, group
    cdef readonly int64_t lane
    cdef public object refusal


@cython.final
cdef class Board:
    cdef CBoard c
    cdef unsigned char[::1] memory

    cpdef void arrive(self, Call call, bint blocking) noexcept
    cpdef bint wait(self, double seconds) noexcept
    cpdef bint wait_room(self, int peer, double seconds) noexcept
    cpdef bint wait_accepted(self, int peer, double seconds) noexcept
    cpdef bint wait_offered(self, int peer, double seconds) noexcept
    cpdef void offer(self, Call call, bint ring) noexcept
    cpdef void ring(self, int peer) noexcept
    cpdef bint accept(self, Call call) noexcept


cdef class Recorder:
    cdef readonly int rank, size
    cdef readonly uint64_t id, collectives
    cdef uint64_t *messages
    cdef public list unchecked

    cdef Call record(
        self, int op, int code, int ndim, int64_t *shape, int reduction, int root, int peer
    )
