cimport cython
from libc.stdint cimport uint32_t, uint64_t

from anycomm._core.buffer cimport Buffer
from anycomm._core.view cimport View

# The first message of an object is a slot: this header, and as much of the body as fits.
cdef struct Header:
    uint32_t mark, entries_bytes
    uint64_t pickle_bytes, body_bytes

cdef enum:
    SLOT_BYTES = 256
    SLOT_ROOM = SLOT_BYTES - 24


@cython.final
cdef class Packed:
    cdef Header header
    cdef bytes body
    cdef list large

    cdef void write_slot(self, char *slot) noexcept
    cdef Buffer rest(self)


@cython.final
cdef class Placement:
    cdef object framework, device
    cdef bint always_on_device
    cdef dict known

    cdef View make(self, object framework, int code, int ndim, void *dims, bint was_on_device)


@cython.final
cdef class Incoming:
    cdef Header header
    cdef bytes body
    cdef list views, large, with_grad
    cdef object error

    cdef Buffer rest(self)
    cdef int make_arrays(self, Placement placement) except -1
    cdef object open(self)


cdef Packed pack_object(object obj)
cdef Packed pack_array(View view)
cdef Incoming read_slot(char *slot)
