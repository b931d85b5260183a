"""Polls and sleeps on handles: a backend's, or a generator's that yields them."""

cimport cython
from cpython.object cimport PyObject_HasAttr
from wait cimport POLL_DONE, POLL_IDLE, POLL_MOVED


@cython.final
cdef class Steps:
    """A generator as a handle. It yields each handle that it must wait for, or None."""

    def __init__(self, generator):
        self.generator = iter(generator)

    def done(self):
        return poll(self) == POLL_DONE


cdef Steps steps_of(object generator):
    cdef Steps steps = Steps.__new__(Steps)
    steps.generator = generator
    return steps


cdef int poll(object handle) except -1:
    if type(handle) is not Steps:
        return POLL_DONE if handle.done() else POLL_IDLE
    cdef Steps steps = <Steps>handle
    cdef int state, moved = POLL_IDLE
    while True:
        if steps.handle is not None:
            state = poll(steps.handle)
            if state != POLL_DONE:
                return state or moved
        steps.handle = None
        handle = next(steps.generator, steps)
        if handle is steps:
            return POLL_DONE
        steps.handle, moved = handle, POLL_MOVED


cdef bint can_sleep_on(object handle) noexcept:
    while type(handle) is Steps:
        handle = (<Steps>handle).handle
    return handle is not None and PyObject_HasAttr(handle, "wait")


cdef int sleep_on(object handle, double seconds) except -1:
    """Gives a Slept. A handle that has FINISHED must not be polled again."""
    if type(handle) is not Steps:
        return FINISHED if handle.wait(seconds) else UNFINISHED
    if sleep_on((<Steps>handle).handle, seconds) == FINISHED:
        (<Steps>handle).handle = None
    return UNFINISHED
