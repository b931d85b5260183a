"""Ends a process that is stuck in its own teardown, where no Python thread can run."""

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
    _exit(exit_status)


def exit_after(unsigned seconds, int status):
    """Call it once. A process that can't start a thread any more goes without."""
    global seconds_left, exit_status
    cdef pthread_t thread
    seconds_left, exit_status = seconds, status
    pthread_create(&thread, NULL, run, NULL)
