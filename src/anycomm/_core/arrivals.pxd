from libc.stdint cimport uint64_t
from wait cimport WaitWord


cdef class Arrivals:
    cdef WaitWord *word        # that a sender wakes, if there is one
    # The calling threads and the monitor thread write these, under the GIL.
    cdef readonly set probers  # the peers that must be told of each message to them
    cdef dict turns            # when `probe` last gave each peer

    cpdef ask(self, list peers)
    cpdef bint has_message(self, int peer, uint64_t number) except -1
    cpdef bint sleep(self, double seconds) except -1
