"""The checker of ranks on one host, which compare calls in shared memory before data moves."""

cimport cython
from libc.stdint cimport uint64_t
from libc.stdlib cimport calloc, free
from wait cimport WaitWord, spin_on, wait_on, wake_sleepers

from anycomm._core.arrivals cimport Arrivals
from anycomm._core.call_log cimport COLLECTIVES, Call
from anycomm._core.checker cimport CLEARED, PEERS_READY, PENDING, Checker

from anycomm._core.checker import CallsDiffer

cdef extern from "shared_check.h" nogil:
    ctypedef struct Sent:
        uint64_t offered
    ctypedef struct SharedCheck:
        int rank, size, agreed, blocking
        WaitWord *collectives
        Sent *sent
    ctypedef struct Awaited:
        pass
    int has_changed(void *) noexcept
    size_t check_nbytes(size_t)
    void check_attach(SharedCheck *, char *)
    void check_announce(SharedCheck *, uint64_t, uint64_t, int)
    Awaited next_announcement(SharedCheck *, uint64_t)
    bint all_announced(SharedCheck *, uint64_t, uint64_t)
    WaitWord *message_word(SharedCheck *, int)
    Awaited acceptance(SharedCheck *, int, uint64_t)
    bint has_accepted(SharedCheck *, int, uint64_t)
    uint64_t accepted_before(uint64_t)
    void check_offer(SharedCheck *, int, uint64_t, uint64_t)
    Awaited offer_from(SharedCheck *, int, uint64_t)
    bint check_accept(SharedCheck *, int, uint64_t, uint64_t)


@cython.final
cdef class SharedChecker(Checker):
    """A sender offers a message's signature, and the receiver accepts it before it receives.

    With `holds_sends` the sender also waits for that, as a library that blocks needs.
    """

    cdef SharedCheck check
    cdef unsigned char[::1] memory
    cdef bint holds_sends

    @staticmethod
    def nbytes(size):
        return check_nbytes(size)

    def __init__(self, memory, int rank, int size, bint holds_sends):
        self.memory, self.holds_sends, self.is_barrier = memory, holds_sends, True
        if <size_t>self.memory.shape[0] < check_nbytes(size):
            raise ValueError("the memory is too small for the shared check")
        self.check.rank, self.check.size = rank, size
        self.check.sent = <Sent *>calloc(size, sizeof(Sent))
        if self.check.sent == NULL:
            raise MemoryError
        check_attach(&self.check, <char *>&self.memory[0])

    def __dealloc__(self):
        free(self.check.sent)

    def release(self):
        self.memory = None

    cdef int announce(self, Call call, bint blocking) except -1:
        check_announce(&self.check, call.number, call.signature, blocking)
        return 0

    cdef int collective(self, Call call, bint must_meet) except -1:
        if not all_announced(&self.check, call.number, call.signature):
            return PENDING
        if not self.check.agreed:
            raise CallsDiffer(call)
        return PEERS_READY if self.check.blocking else CLEARED

    cdef int message(self, Call call, bint empty) except -1:
        cdef SharedCheck *check = &self.check
        cdef Awaited offer
        if not call.op.sending:
            offer = offer_from(check, call.peer, call.number)
            if not has_changed(&offer):
                return PENDING
            if not check_accept(check, call.peer, call.number, call.signature):
                raise CallsDiffer(call)
            if self.holds_sends:
                wake_sleepers(message_word(check, call.peer))
            return PEERS_READY
        if check.sent[call.peer].offered <= call.number:
            if not has_accepted(check, call.peer, accepted_before(call.number)):
                return PENDING
            check_offer(check, call.peer, call.number, call.signature)
            if not self.holds_sends:
                return CLEARED
            wake_sleepers(message_word(check, call.peer))
        return PEERS_READY if has_accepted(check, call.peer, call.number + 1) else PENDING

    cdef int posted(self, Call call) except -1:
        # Waking waits until the peer can see this rank's writes, so it is left until after posting.
        if not self.holds_sends:
            wake_sleepers(message_word(&self.check, call.peer))
        return 0

    cdef inline Awaited awaited(self, Call call) noexcept:
        """What a pending call is waiting for."""
        if call.lane == COLLECTIVES:
            return next_announcement(&self.check, call.number)
        if not call.op.sending:
            return offer_from(&self.check, call.peer, call.number)
        if self.check.sent[call.peer].offered <= call.number:
            return acceptance(&self.check, call.peer, accepted_before(call.number))
        return acceptance(&self.check, call.peer, call.number + 1)

    cdef bint spin(self, Call call) noexcept:
        cdef Awaited awaited = self.awaited(call)
        return spin_on(has_changed, &awaited)

    cdef bint sleep(self, Call call, double seconds, double idle) except -1:
        cdef Awaited awaited = self.awaited(call)
        cdef WaitWord *word = message_word(&self.check, self.check.rank)
        if call.lane == COLLECTIVES:
            word = self.check.collectives
        if not spin_on(has_changed, &awaited):
            with nogil:
                wait_on(word, has_changed, &awaited, seconds, idle)
        return True


@cython.final
cdef class OfferedArrivals(Arrivals):
    """It looks for the signature that a sender offers."""

    cdef SharedChecker checker

    def __init__(self, SharedChecker checker not None):
        self.checker, self.word = checker, message_word(&checker.check, checker.check.rank)

    cpdef bint has_message(self, int peer, uint64_t number) except -1:
        cdef Awaited offer = offer_from(&self.checker.check, peer, number)
        return has_changed(&offer)
