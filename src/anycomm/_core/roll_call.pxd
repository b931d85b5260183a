from anycomm._core.request cimport Executor


cdef bint anyone_asks(Executor executor, bint asks, object timeout) except -1
