from anycomm._core.operations cimport Operation
from anycomm._core.view cimport View

cdef double seconds_of(object timeout) except -1
cdef int rank_of(object rank, object name, int size) except -1
cdef int reduction_of(object op, int code) except -1
cdef object items_of(object items, str name, int size)
cdef View source_of(object array, object name, object device)
cdef View target_of(object array, object name, object device)
cdef int check_rows(View x, int size) except -1
cdef View result_of(Operation op, View x, object out, int rank, int size, object device)
cdef int check_apart(list views, list names, int first_target) except -1
