from anycomm._core.request cimport Executor


cdef object probe(Executor executor, sources, bint block, timeout)
