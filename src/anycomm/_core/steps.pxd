cimport cython
from compiled_channel cimport CompiledChannel, Message
from libc.stdint cimport uintptr_t
from span cimport Span
from wait cimport Poll, WaitWord
from wire cimport Wire

cdef enum Slept:
    CANNOT_SLEEP
    UNFINISHED
    FINISHED


cdef class Steps:
    cdef object generator, handle

    cdef object resume(self)


@cython.final
cdef class WireHandle:
    cdef object backend
    cdef Wire *wire
    cdef uintptr_t[2] requests
    cdef int count, finished

    cdef int test(self) noexcept nogil
    cdef bint start(self, Span *sent, Span *received, int peer) except -1
    cdef bint poll(self, double seconds) except -1
    cdef inline bint outcome(self, int code) except -1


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
