cimport cython


@cython.final
cdef class Tree:
    cdef readonly object root, name, structure
    cdef readonly list leaves
    cdef list tokens
    cdef list others    # the containers that are no plain dict, list or tuple, in their order
    cdef Py_ssize_t items, next_token, next_leaf, next_other  # of the walk under way

    cdef int walk(self, object node, void **ancestors, int depth) except -1
    cdef object build(self, list values, bint copying)
    cdef int hold_still(self) except -1
    cpdef object rebuild(self, list values)
