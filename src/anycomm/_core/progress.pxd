from wire cimport Wire


cdef class Advanceable:
    # Under the GIL, by any thread.
    cdef int active    # its queues that are not empty
    cdef int waiters   # the threads that are waiting for one of its requests
    cdef bint watched

    cdef int advance_unattended(self, bint check) except -1


cdef int watch(Advanceable executor) except -1
cdef bint others_active(Advanceable executor) noexcept
cdef int advance_others(Advanceable executor) except -1
cdef int keep_moving(Wire *wire, bint is_open) except -1
cdef bint nudge_libraries(bint due) except -1
