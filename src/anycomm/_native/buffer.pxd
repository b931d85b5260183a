cimport cython
from libc.stdint cimport int64_t

cdef enum:
    BOOL = 0
    UINT8 = 5
    BFLOAT16 = 10
    FLOAT16 = 9
    COMPLEX64 = 13
    DTYPE_COUNT = 15

cdef struct Span:
    char *data
    int64_t nbytes
    int64_t *shape
    int64_t *strides  # in units of `unit` bytes; NULL if contiguous
    int ndim, code, unit, device_type, device_id
    bint contiguous, readonly


@cython.final
cdef class Buffer:
    cdef char *data
    cdef readonly Py_ssize_t nbytes
    cdef int code
    cdef readonly object device
    cdef object owner


@cython.final
cdef class Kind:
    cdef readonly object name, adapter, memory
    cdef object export, written
    cdef void *exchange


cdef Kind kind_of(object array)
cdef object read(object array, Kind kind, Span *span)
cdef int read_ndarray(object array, Span *span) except -1
cdef Buffer host_buffer(char *data, int64_t nbytes, int code, object owner)
