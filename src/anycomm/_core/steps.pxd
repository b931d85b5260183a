cimport cython
from compiled_channel cimport CompiledChannel, Message
from wait cimport Poll, WaitWord

cdef enum Slept:
    CANNOT_SLEEP
    UNFINISHED
    FINISHED


@cython.final
cdef class Steps:
    cdef object generator, handle


@cython.final
cdef class CompiledHandle:
    # Only the holder of the communicator's lock may poll it.
    cdef object backend, call
    cdef CompiledChannel *channel
    cdef Poll function
    cdef void *subject
    cdef WaitWord *word
    cdef size_t nbytes  # of a collective
    cdef Message message
    cdef unsigned wakes
    cdef double end

    cdef inline bint is_light(self) noexcept
    cdef int poll(self, bint spin) except -1
    cdef bint poll_until_idle(self, double seconds, double idle) noexcept
    cdef void sleep(self) noexcept


cdef Steps steps_of(object generator)
cdef int poll(object handle) except -1
cdef Steps innermost(object handle)
