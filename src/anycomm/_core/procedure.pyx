"""The request of a call that runs as plain Python on the calling thread: init, split and close."""

from wait cimport clock_now

from anycomm._core.call_log cimport Call
from anycomm._core.clock cimport running_time
from anycomm._core.health cimport this_thread
from anycomm._core.operations cimport OPERATIONS
from anycomm._core.request cimport (
    DONE, QUEUED, RUNNING, Executor, Request, attend, stop_attending,
)

import contextlib


cdef class Procedure(Request):
    """A context with the deadline and the errors of any call: an exception breaks the communicator.

    `call` is a numbered Call, or the name of an operation that takes no number. Its time runs
    from now, or from the reading of the clock in `since`.
    """

    cdef bint in_backend

    def __init__(self, Executor executor not None, call, timeout=None, double since=0):
        self.executor, self.blocking, self.owner = executor, True, this_thread()
        self.call = call if isinstance(call, Call) else executor.log.unnumbered(OPERATIONS[call])
        self.set_timeout(timeout)
        self.since = since or running_time(clock_now())

    def __enter__(self):
        self.executor.unqueued.append(self)
        attend(self)
        return self

    def __exit__(self, kind, error, traceback):
        try:
            if error is not None:
                raise self.executor.fail(error, self, True)
        finally:
            self.executor.unqueued.remove(self)
            stop_attending(self)

    def wait_for(self, handle):
        """Wait for a handle, as a step of this call."""
        self.phase, self.handle = RUNNING, handle
        try:
            self.executor.wait(self, DONE)
        finally:
            self.phase = QUEUED
            self.mark(self.in_backend)

    cdef void mark(self, bint in_backend) noexcept:
        self.in_backend = in_backend
        if in_backend or self.executor.health.running == <void *>self:
            self.executor.health.running = <void *>self if in_backend else NULL

    @contextlib.contextmanager
    def in_library(self):
        """The monitor thread minds the deadline, since the library may block."""
        self.mark(True)
        try:
            yield
        finally:
            self.mark(False)

    @contextlib.contextmanager
    def exclusive(self):
        """No other thread calls the backends meanwhile."""
        self.executor.health.reserver = this_thread()
        try:
            self.wait_for(None)  # which needs the lock, so its present holder has left
            yield
        finally:
            self.executor.health.reserver = NULL
