cpdef enum State:
    OPEN
    BROKEN
    CLOSED


cdef class Health:
    # Every field is read and written under the GIL, by any thread. The compiled methods don't give
    # the GIL up between a test and the write that depends on it, so they need no other lock.
    cdef readonly int state
    cdef readonly object fault       # why it is not open; None until that is known
    cdef readonly bint halted        # nothing may be advanced again
    cdef readonly int users          # the threads that hold the lock or are waiting for a request
    cdef readonly int explaining     # the threads that are finding out what broke it
    cdef public bint raised          # the program has been told of the fault
    cdef public bint peers_left      # set by the monitor thread: some rank has closed
    cdef public double timeout
    cdef readonly object inside      # the request whose step or backend call is running
    cdef void *holder                # the thread that holds the lock
    cdef void *reserver              # the only thread that may take the lock, if there is one
    cdef bint released

    cdef bint is_free(self, void *thread) noexcept
    cdef bint try_lock(self, void *thread) noexcept
    cdef int unlock(self) except -1
    cdef int leave(self) except -1
    cdef void halt(self) noexcept
    cdef int release_if_unused(self) except -1
