"""Whether a communicator may be used, and by which thread."""


cdef class Health:
    """One communicator's lock, and its state: open, broken or closed.

    Nothing that a thread may be using is freed. Once there is a fault, the waits in progress may
    still finish, and the last thread to leave calls `release`.

    The runtime's subclass adds what needs the other ranks: `error`, `check`, `explain`, `release`.
    """

    cdef bint is_free(self, void *thread) noexcept:
        return self.holder == NULL and not self.halted and self.reserver in (NULL, thread)

    cdef bint try_lock(self, void *thread) noexcept:
        """The holder of the lock may advance requests, and so call the backends."""
        if not self.is_free(thread):
            return False
        self.holder = thread
        self.users += 1
        return True

    cdef int unlock(self) except -1:
        self.holder = NULL
        return self.leave()

    cdef int leave(self) except -1:
        self.users -= 1
        return 0 if self.state == OPEN else self.release_if_unused()

    cdef void halt(self) noexcept:
        """A call was cut short, so no later one could be trusted. This allocates nothing."""
        self.halted = True
        if self.state == OPEN:
            self.state = BROKEN

    cdef int release_if_unused(self) except -1:
        if self.fault is not None and not self.users and not self.released:
            self.released = self.halted = True
            self.release()
        return 0

    def set_fault(self, fault):
        """Break the communicator; false if it already has a fault."""
        if self.fault is not None:
            return False
        self.fault, self.state = fault, BROKEN
        return True

    def release_unless_used(self):
        self.release_if_unused()

    def set_closed(self, fault, bint inherited=False):
        """`inherited` is for a forked child, which must leave its parent's backends alone."""
        self.fault, self.state, self.halted = fault, CLOSED, True
        self.released |= inherited
        self.release_if_unused()
