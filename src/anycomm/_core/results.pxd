cimport cython


@cython.final
cdef class Deferred:
    # Any thread that waits may resolve it, under the GIL.
    cdef object function, value
    cdef tuple arguments

    cdef object resolve(self)


cdef Deferred frozen(object freeze, object array, object like)
cpdef list resolve_each(list results)
cdef object deferred_list(list results)


cdef inline Deferred deferred(object function, tuple arguments):
    cdef Deferred result = Deferred.__new__(Deferred)
    result.function, result.arguments = function, arguments
    return result


cdef inline object resolved(object result):
    return (<Deferred>result).resolve() if type(result) is Deferred else result
