"""Ends a process that is stuck in its own teardown, where no Python thread can run."""

from libc.signal cimport SIG_DFL, raise_, signal
from posix.unistd cimport _exit, sleep

cdef extern from "pthread.h":
    ctypedef unsigned long pthread_t
    int pthread_create(pthread_t *, void *, void *(*)(void *) noexcept nogil, void *)

cdef unsigned seconds_left
cdef int exit_status


cdef void *run(void *unused) noexcept nogil:
    cdef unsigned left = seconds_left
    while left:
        left = sleep(left)
    if exit_status < 0:
        signal(-exit_status, SIG_DFL)
        raise_(-exit_status)
        _exit(128 - exit_status)  # a container's first process survives that
    _exit(exit_status)


def exit_after(unsigned seconds, int status):
    """Call it once. A negative status is a signal to die of.

    A process that can't start a thread any more goes without.
    """
    global seconds_left, exit_status
    cdef pthread_t thread
    seconds_left, exit_status = seconds, status
    pthread_create(&thread, NULL, run, NULL)
