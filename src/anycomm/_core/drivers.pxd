cimport cython
from libc.stdint cimport int64_t

from anycomm._core.buffer cimport Buffer
from anycomm._core.operations cimport NATIVE_COUNT, Operation
from anycomm._core.staging cimport Memory

cdef enum Way:
    NOTHING          # no data moves
    COPY             # the rank is alone
    NATIVE           # the backend's own method
    SUM_AND_DIVIDE   # an average, by the backend's own sum
    GENERIC          # an algorithm on `post`

# How a collective runs, and what the backend is told that it reduces.
cdef struct Route:
    Way way
    int code, reduction

cdef struct KnownRoute:
    Route route
    int64_t nbytes
    int code, reduction
    bint known


cdef class Driver:
    cdef readonly object backend
    cdef readonly int rank, size
    cdef readonly bint stream_ordered, abort_wakes_callers
    cdef readonly bint addresses_host, addresses_device
    cdef bint polled
    cdef object algorithms, backend_post, backend_receive
    cdef list methods
    cdef KnownRoute[NATIVE_COUNT] routes

    cdef int route(self, Route *route, Operation op, int code, int reduction, int64_t nbytes) except -1
    cdef object collective(
        self, Operation op, Route *route, Buffer x, Buffer out, int root, Memory memory, bint block
    )
    cdef object call(self, object method, tuple arguments, bint block)
    cdef object post(self, object sends, object recvs, object stream, bint block)
    cdef object expect(self, Buffer data, int peer)
    cdef object receive(self, Buffer data, int peer, object expected, object stream, bint block)


@cython.final
cdef class Context:
    cdef Driver driver
    cdef readonly Memory memory
    cdef readonly int rank, size
    cdef bint block

    cdef object post(self, object sends, object recvs)


cdef Context new_context(Driver driver, Memory memory, bint block)
