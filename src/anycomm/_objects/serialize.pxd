cimport cython
from libc.stdint cimport uint32_t, uint64_t

from anycomm._core.buffer cimport Buffer
from anycomm._core.view cimport View

# A packed object is this header and then its body. Its first message, the slot, is as much of
# that as fits a length that both ends know.
cdef struct Header:
    uint32_t mark
    uint32_t longest  # the most that any object of this sender's call would like its slot to be
    uint64_t pickle_bytes, entries_bytes, nbytes  # nbytes counts the header too


@cython.final
cdef class Packed:
    cdef Buffer data  # padded to a whole slot
    cdef Header *header
    cdef list large


@cython.final
cdef class Placement:
    cdef object framework, device
    cdef bint always_on_device
    # The latest array's framework, whether it was on a device, and where it went. Under the GIL.
    cdef tuple latest

    cdef View make(self, char *entry)


@cython.final
cdef class Incoming:
    cdef Header header
    cdef Buffer owner
    cdef char *start
    cdef list arrays, large, with_grad
    cdef bint has_immutable  # and so a Deferred in `arrays`
    cdef object error

    cdef int make_arrays(self, Placement placement) except -1
    cdef object open(self)


cdef Packed pack_object(object obj, Py_ssize_t slot_bytes, bint last)
cdef Packed pack_array(View view, Py_ssize_t slot_bytes)
cdef Incoming read_slot(Buffer slots, Py_ssize_t start, Py_ssize_t slot_bytes)
