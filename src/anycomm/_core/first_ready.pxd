from anycomm._core.request cimport Executor, Request


cdef class Probe(Request):
    cdef list peers

    cdef int look_for_message(self) except -1


cdef Py_ssize_t watch_until_one_finishes(list requests, list leaders, double seconds) except -1
cdef object probe(Executor executor, sources, bint block, timeout)
