cdef extern from "pthread.h":
    void *this_thread "(void *)pthread_self"()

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
    cdef public bint newcomers_wait  # set by the monitor thread: a rebuild would admit some
    cdef public double timeout
    cdef void *running               # the request whose step or backend call is running; borrowed
    cdef void *holder                # the thread that holds the lock
    cdef void *reserver              # the only thread that may take the lock, if there is one
    cdef bint released
    cdef void *closer                # the thread that is closing it, which alone minds deadlines
    cdef bint exiting                # that thread is ending the process

    cdef void halt(self) noexcept
    cdef int release_if_unused(self) except -1
    cdef void park_if_exiting(self) noexcept


cdef inline bint is_free(Health health) noexcept:
    return health.holder == NULL and not health.halted and health.reserver in (NULL, this_thread())


cdef inline bint try_lock(Health health) noexcept:
    """The holder of the lock may advance requests, and so call the backends."""
    if not is_free(health):
        return False
    health.holder = this_thread()
    health.users += 1
    return True


cdef inline int unlock(Health health) except -1:
    health.holder = health.running = NULL
    return leave(health)


cdef inline int leave(Health health) except -1:
    health.users -= 1
    return 0 if health.state == OPEN else health.release_if_unused()


cdef inline int check_not_reentered(Health health) except -1:
    """In a wait, which could never end if this thread's interrupted call has the lock."""
    if health.holder == this_thread():
        raise RuntimeError(
            "a signal handler or a finaliser used a communicator in the middle of its call"
        )
    return 0
