"""How a rank learns that a peer has sent a message for which it has posted no receive."""

from libc.stdint cimport uint64_t


cdef class Arrivals:
    """The interface, and that of a rank that is alone. None of it needs the communicator's lock."""

    def __cinit__(self):
        self.probers, self.turns = set(), {}

    cpdef ask(self, list peers):
        """A probe for these peers is starting."""

    cpdef bint has_message(self, int peer, uint64_t number) except -1:
        """Whether another rank has sent this message. All its earlier ones have been received."""
        return False

    cpdef bint sleep(self, double seconds) except -1:
        """With no `word`: sleep until the answer may have changed; false if it can't."""
        return False

    def tell(self, peer, count):
        """This rank has now sent so many messages to one of its `probers`."""
