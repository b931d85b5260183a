from libc.stdint cimport int64_t

from anycomm._core.operations cimport Operation
from anycomm._core.view cimport Array

cdef double seconds_of(object timeout) except -1
cdef int rank_of(object rank, object name, int size) except -1
cdef int reduction_of(object op, int code) except -1
cdef object items_of(object items, str name, int size)
cdef str item_name(list names, Py_ssize_t index)
cdef object source_of(object array, object name, object device, Array *found)
cdef object target_of(object array, object name, object device, Array *found)
cdef int check_rows(Array *x, int size) except -1
cdef object result_of(
    Operation op, Array *x, object holder, object out, int rank, int size, object device,
    Array *found,
)
cdef int check_result(
    Operation op, Array *x, Array *out, int rank, int size, object x_name, object name
) except -1
cdef tuple shape_of(int ndim, int64_t *dims)
cdef bint has_shape(Array *array, int ndim, int64_t *dims) noexcept
cdef (int64_t, int64_t) bounds(Array *array) noexcept
cdef bint overlap(Array *a, Array *b) except -1
cdef object overlap_error(a, b)
cdef int check_apart(Array *arrays, int count, int sends) except -1
