cimport cython

cdef enum Slept:
    CANNOT_SLEEP
    UNFINISHED
    FINISHED


@cython.final
cdef class Steps:
    cdef object generator, handle


cdef Steps steps_of(object generator)
cdef int poll(object handle) except -1
cdef int sleep_on(object handle, double seconds) except -1
cdef bint can_sleep_on(object handle) noexcept
