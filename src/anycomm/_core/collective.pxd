from libc.stdint cimport int64_t

from anycomm._core.buffer cimport Buffer
from anycomm._core.drivers cimport Route
from anycomm._core.operations cimport Operation
from anycomm._core.request cimport Executor, Request


cdef class Collective(Request):
    cdef Operation op
    cdef Route route
    cdef Buffer x, out
    cdef bint must_meet  # it waits for the other ranks even if the checker wouldn't
    cdef bint block


cdef Collective prepare(Executor executor, Operation op, x, out, reduction, root)
cdef Collective meeting(Executor executor, Operation op)
cdef int check_turn(Executor executor) except -1
cdef int refuse(Executor executor, Operation op, object error) except -1
