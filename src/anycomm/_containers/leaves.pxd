cimport cython

from anycomm._containers.tree cimport Tree
from anycomm._core.buffer cimport Buffer
from anycomm._core.drivers cimport Driver
from anycomm._core.operations cimport Operation
from anycomm._core.staging cimport Staging
from anycomm._core.view cimport Array, View


@cython.final
cdef class Leaves:
    # Set by the calling thread before the request is submitted, and then only read.
    cdef Tree tree
    cdef int count
    cdef Array *arrays       # by position; their shapes and strides last only until the call starts
    cdef int *ties           # for each position, the first that has the very same array
    cdef list holders
    cdef bint written, ordinary
    cdef bint has_new        # some arrays are not the caller's
    cdef list described      # those that have no View, and whose adapter has yet to hear of a write
    cdef object all_written

    cdef object name_of(self, int position)
    cdef View view_at(self, int position)
    cdef Buffer buffer_at(self, int position)
    cdef bint is_immutable(self, int position) noexcept
    cdef bint suits(self, Driver driver) noexcept
    cdef list views(self)
    cdef int stage(self, Staging staging, list views, bint keep) except -1
    cdef object result(self)


cdef Leaves leaves_of(Tree tree, object device, bint written)
cdef Leaves new_results(Operation op, Leaves sources, int size, object device)
cdef Leaves given_results(Operation op, Leaves sources, out, int rank, int size, object device)
