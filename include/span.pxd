from libc.stdint cimport int64_t

cdef extern from "span.h" nogil:
    ctypedef struct Piece:
        char *data
        size_t end
    ctypedef struct Layout:
        int ndim, itemsize
        int64_t *shape
        int64_t *strides
        const Piece *pieces
        size_t piece_count
    ctypedef struct Span:
        char *data
        size_t nbytes
        const Layout *layout
    void copy_strided(char *flat, const Span *span, size_t offset, size_t nbytes, bint packing)
    void copy_whole(const Span *to, const Span *source)
