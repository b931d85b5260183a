cimport cython
from libc.stdint cimport int64_t
from span cimport Layout, Span

from dlpack cimport DLTensor

cdef extern from "Python.h":
    Py_ssize_t references "Py_REFCNT"(void *)

# Positions in ALL_DTYPES.
cdef enum:
    BOOL = 0
    INT64 = 4
    UINT8 = 5
    FLOAT16 = 9
    BFLOAT16 = 10
    FLOAT32 = 11
    FLOAT64 = 12
    COMPLEX64 = 13
    COMPLEX128 = 14
    FIRST_FLOAT8 = 15
    DTYPE_COUNT = 24

# Positions in ALL_REDUCTIONS.
cdef enum:
    SUM, PROD, MIN, MAX, AVG

# A shorter copy takes less time than getting the GIL back may.
cdef enum:
    RELEASE_GIL_BYTES = 65536

cdef int[DTYPE_COUNT] ITEMSIZE
cdef int[DTYPE_COUNT] DL_CODE
cdef int CUDA_TYPE  # what DLPack calls the "cuda" devices here; frameworks for ROCm use that name


@cython.final
cdef class Buffer:
    cdef char *data
    cdef readonly Py_ssize_t nbytes
    cdef int code
    cdef readonly object device
    cdef object owner
    cdef const Layout *layout  # of a strided array; only a compiled channel is given such a Buffer


cdef inline Span span_of(Buffer data) noexcept:
    return Span(NULL, 0, NULL) if data is None else Span(data.data, data.nbytes, data.layout)


cdef int dlpack_code(DLTensor *tensor) noexcept
cdef int code_of(object dtype) except -1
cdef object unsupported(object dtype)
cdef Buffer host_buffer(char *data, int64_t nbytes, int code, object owner)
cdef Buffer part(Buffer whole, Py_ssize_t start, Py_ssize_t nbytes, int code)
cpdef Buffer allocate(Py_ssize_t nbytes)
cpdef int copy(Buffer dst, Buffer src) except -1


cdef inline Buffer as_dtype(Buffer data, int code):
    return data if data.code == code else part(data, 0, data.nbytes, code)


cdef inline Buffer buffer_of(Span *span, object holder, int code):
    """The Buffer for a span; None if it has no holder. A holder that is a Buffer is that one."""
    if holder is None or type(holder) is Buffer:
        return None if holder is None else as_dtype(<Buffer>holder, code)
    cdef Buffer data = host_buffer(span.data, span.nbytes, code, holder)
    data.layout = span.layout
    return data
