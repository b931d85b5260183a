"""Whether a communicator may be used, and by which thread."""

from posix.unistd cimport pause


cdef class Health:
    """One communicator's lock, and its state: open, broken or closed.

    Nothing that a thread may be using is freed. Once there is a fault, the waits in progress may
    still finish, and the last thread to leave calls `release`.

    The runtime's subclass adds what needs the other ranks: `error`, `check`, `explain`, `release`.
    """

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

    cdef void park_if_exiting(self) noexcept:
        """A daemon thread's call never returns once the process is exiting.

        Python ends a thread that wants the GIL by then, and under C++ frames that aborts.
        """
        if self.exiting and self.closer != this_thread():
            with nogil:
                while True:
                    pause()

    def start_closing(self, bint exiting):
        """From now on no call may start."""
        self.closer, self.exiting = this_thread(), exiting

    @property
    def inside(self):
        """The request whose step or backend call is running, if any."""
        return None if self.running == NULL else <object>self.running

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
