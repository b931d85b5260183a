from libc.stdint cimport int64_t

cdef extern from "span.h" nogil:
    ctypedef struct Layout:
        int ndim, itemsize
        int64_t *shape
        int64_t *strides
    ctypedef struct Span:
        char *data
        size_t nbytes
        const Layout *layout
    void copy_whole(const Span *to, const Span *source)
