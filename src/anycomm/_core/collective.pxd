from anycomm._core.buffer cimport Buffer
from anycomm._core.drivers cimport Arguments, Driver, Route, Way
from anycomm._core.operations cimport Operation
from anycomm._core.request cimport Executor, Path, Request
from anycomm._core.streams cimport Streams
from anycomm._core.view cimport View


cdef class Collective(Request):
    # Set before it is submitted. Then the holder of the communicator's lock may write them.
    cdef Operation op
    cdef Arguments arguments
    cdef object x, out   # what holds each span of the arguments
    cdef bint must_meet  # it waits for the other ranks even if the checker wouldn't
    cdef object further  # Steps that follow its own, as part of the same call

    cdef void use_buffers(self, Buffer x, Buffer out) noexcept
    cdef object start(self)
    cdef int go_further(self) noexcept


cdef Collective prepare(Executor executor, Operation op, x, out, reduction, root, bint blocking)
cdef Path path_of(Driver driver, Way way) noexcept
cdef object reduction_on_host(Streams streams, Route *route, View view)
cdef Collective meeting(Executor executor, Operation op)
cdef int check_turn(Executor executor) except -1
cdef int refuse(Executor executor, Operation op, object error) except -1
