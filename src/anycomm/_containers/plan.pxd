cimport cython
from libc.stdint cimport uint64_t
from span cimport Span

from anycomm._containers.leaves cimport Leaves
from anycomm._core.buffer cimport Buffer
from anycomm._core.call_log cimport Call
from anycomm._core.operations cimport Operation
from anycomm._core.staging cimport Memory


@cython.final
cdef class Round:
    cdef int *positions
    cdef int count, first, code
    cdef Py_ssize_t nbytes

    cdef object where(self, Leaves leaves, bint takes_strided, bint has_rows, Span *span)
    cdef int copy(self, Leaves leaves, Buffer bucket, Memory memory, bint packing) except -1


@cython.final
cdef class Plan:
    # It doesn't change once it is made, so any thread may read it.
    cdef object structure
    cdef uint64_t signature
    cdef list rounds
    cdef list leaves               # the dtype's code, the shape and the tie of each
    cdef dict dtypes               # the first position that has each code
    cdef Py_ssize_t nbytes, bucket_bytes
    cdef bint has_twins            # two large leaves have one length, and so may be tied

    cdef Call new_call(self, Operation op, int reduction, int root, int peer)


cdef Plan plan_for(Leaves leaves, Py_ssize_t large_bytes, bint reducing)
