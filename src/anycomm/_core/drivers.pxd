cimport cython
from libc.stdint cimport int64_t
from span cimport Span
from wire cimport Wire

from anycomm._core.buffer cimport Buffer
from anycomm._core.call_log cimport Call
from anycomm._core.operations cimport NATIVE_COUNT, Operation
from anycomm._core.staging cimport Memory
from anycomm._core.streams cimport Streams
from anycomm._core.view cimport Array

cdef enum Way:
    NOTHING          # no data moves
    COPY             # the rank is alone
    NATIVE           # the backend's own method
    SUM_AND_DIVIDE   # an average, by the backend's own sum
    GENERIC          # an algorithm on `post`
    CARRIED          # the data travels with the check
    TWO_LEVEL        # in shared memory within each host, and on `post` between them

# How a collective runs, and what the backend is told that it reduces.
cdef struct Route:
    Way way
    int code, reduction

# A span that this rank lacks has no bytes.
cdef struct Arguments:
    Route route
    Span x, out
    int root
    bint block

cdef enum:
    QUICK_ROUND_BYTES = 64 << 10  # in shared memory
    SLOW_ROUND_BYTES = 1 << 20    # through a socket or a kernel's launch

cdef struct KnownRoute:
    Route route
    int64_t nbytes
    int code, reduction
    bint known


cdef class Driver:
    cdef readonly object backend
    cdef readonly Streams streams  # if it is stream-ordered, and on a device
    cdef readonly int rank, size
    cdef readonly bint stream_ordered, abort_wakes_callers
    cdef readonly bint addresses_host, addresses_device
    cdef readonly bint gave_up_buffers  # it has ended, and its library will touch none again
    cdef public object two_level   # its `TwoLevel`, if the channel has one
    cdef bint polled, takes_batches, takes_strided
    cdef bint polls_are_final      # if a poll finds no progress, none is on its way from the dead
    cdef Py_ssize_t round_bytes    # packing so many takes about as long as one more collective
    cdef object algorithms, backend_post, backend_receive
    cdef list methods
    cdef Wire *wire  # if the backend has one, until it ends
    cdef KnownRoute[NATIVE_COUNT] routes

    cdef int let_go(self) except -1
    cdef int route(
        self, Route *route, Operation op, int code, int reduction, int64_t nbytes
    ) except -1
    cdef int way_of(self, Operation op, Route *route, int64_t nbytes) except -1
    cdef object collective(
        self, Operation op, Arguments *given, object x_holder, object out_holder, Memory memory,
        Call call,
    )
    cdef object call(self, object method, tuple arguments, bint block)
    cdef object post(self, object sends, object recvs, object stream, bint block)
    cdef object swap(self, tuple sends, tuple recvs)
    cdef object expect(self, Span *span, object holder, int peer)
    cdef object message(
        self, Call call, Span *span, object holder, object expected, Memory memory, bint block
    )


@cython.final
cdef class Context:
    cdef Driver driver
    cdef readonly Memory memory
    cdef readonly int rank, size
    cdef bint block
    cdef list ranks  # in the channel, if it has only some of them

    cdef object post(self, object sends, object recvs)


cdef inline bint takes(Driver driver, Array *array) noexcept:
    """Whether the backend can use the array where it lies."""
    return (
        array.ordinary and driver.addresses_host
        and (array.span.layout == NULL or driver.takes_strided)
    )


cdef Context new_context(Driver driver, Memory memory, bint block)
