cimport cython

from anycomm._core.buffer cimport Buffer
from anycomm._core.call_log cimport Call
from anycomm._core.operations cimport Operation
from anycomm._core.request cimport Executor, Queue, Request

cdef class Messages
cdef class MessageQueue


@cython.final
cdef class Transfer:
    # Set before it is queued. After that, written by the holder of the communicator's lock.
    cdef Messages request
    cdef MessageQueue queue
    cdef Call call
    cdef Buffer data
    cdef object handle, expected
    cdef bint tried_early, posted, finished
    cdef Transfer sibling  # the next of its request
    cdef Transfer next     # the next in its queue; any thread may append, under the GIL


@cython.final
cdef class MessageQueue(Queue):
    cdef Executor executor
    cdef int peer
    cdef bint sending
    cdef Py_ssize_t length
    cdef Transfer first, unposted, last
    cdef bint reserved     # by a thread whose object takes several rounds of messages

    cdef int push(self, Transfer transfer) except -1
    cdef int check_unreserved(self) except -1
    cdef void pop(self) noexcept
    cdef int post_cleared(self) except -1
    cdef int match_own(self) except -1
    cdef bint sleep(self, double seconds, double idle) except -1


@cython.final
cdef class Messages(Request):
    cdef Transfer first, last
    cdef Py_ssize_t unfinished, unposted
    cdef list sends, recvs  # cleared, and waiting to be posted as one group

    cdef int add(self, Call call, Buffer data) except -1


cdef Messages new_messages(Executor executor)
cdef MessageQueue queue_of(Executor executor, int peer, bint sending)
cdef Messages prepare_message(Executor executor, Operation op, array, peer, bint blocking)
cdef Messages prepare_exchange(Executor executor, sends, recvs, bint blocking)
cdef object refuse_message(Executor executor, object error)
