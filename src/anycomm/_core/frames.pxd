cimport cython
from libc.stdint cimport uint32_t, uint64_t
from span cimport Span
from wire cimport Wire

from anycomm._core.buffer cimport Buffer
from anycomm._core.call_log cimport Call
from anycomm._core.drivers cimport Driver

# What a slot starts with. The last two fields are a collective's.
cdef struct Header:
    uint64_t signature, nbytes
    uint32_t row_bytes, flags


@cython.final
cdef class Link:
    cdef Driver driver
    cdef Wire *wire     # if the backend has one
    cdef object backend
    cdef size_t room    # for a payload in the slot
    cdef list inboxes   # by peer, made on first use
    cdef Buffer outbox  # for the next message; None while a send has it

    cdef Buffer new_slot(self)
    cdef inline size_t sent_bytes(self, Header *header) noexcept
    cdef void fill(self, Buffer slot, Header *header, const char *payload) noexcept
    cdef object swap(self, Buffer outgoing, Buffer incoming, int peer, bint alone)
    cdef object send(self, Call call, Span *span, object holder, object stream)
    cdef object receive(self, Call call, Span *span, object holder, object stream)
