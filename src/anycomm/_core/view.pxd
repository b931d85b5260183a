cimport cython
from libc.stdint cimport int64_t

from anycomm._core.buffer cimport Buffer

cdef enum:
    INLINE_DIMS = 4
    MOST_DIMS = 64


@cython.final
cdef class ArrayKind:
    cdef readonly object name, adapter, memory
    cdef object export, written
    cdef void *exchange


@cython.final
cdef class View:
    cdef readonly object array, given, device
    cdef readonly ArrayKind kind
    cdef readonly int64_t nbytes
    cdef readonly bint contiguous, readonly, stands_in
    cdef object owner
    cdef char *data
    cdef int ndim, code
    cdef int64_t *dims
    cdef int64_t *strides  # in bytes
    cdef int64_t[2 * INLINE_DIMS] inline_layout

    cdef int set_ndim(self, int ndim) except -1
    cdef Buffer flat(self, int code)
    cdef int mark_written(self) except -1


cpdef ArrayKind kind_of(object array)
cdef View read(object array)
cpdef View view_of(object array)
cdef View empty(object adapter, int ndim, int64_t *dims, int code, object device)
cpdef int pack(Buffer flat, View view) except -1
cpdef int unpack(View view, Buffer flat) except -1
