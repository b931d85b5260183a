"""The check in band: signatures travel on the channel itself, ahead of the data or with it."""

cimport cython
from libc.stdint cimport int64_t, uint64_t
from span cimport Span
from wait cimport POLL_DONE

from anycomm._core.arrivals cimport Arrivals
from anycomm._core.call_log cimport Call
from anycomm._core.checker cimport CLEARED, PEERS_READY, Checker
from anycomm._core.drivers cimport CARRIED, NOTHING, SLOW_ROUND_BYTES, Arguments, Driver, Route
from anycomm._core.frames cimport Link
from anycomm._core.health cimport Health, try_lock, unlock
from anycomm._core.opening cimport Opening
from anycomm._core.operations cimport Operation
from anycomm._core.staging cimport Memory
from anycomm._core.steps cimport poll, steps_of


@cython.final
cdef class InBandChecker(Checker):
    """It clears every call at once, since the driver does the comparing."""

    cdef bint blocking

    def __init__(self):
        self.is_barrier = True

    cdef int announce(self, Call call, bint blocking) except -1:
        self.blocking = blocking
        return 0

    cdef int collective(self, Call call, bint must_meet) except -1:
        return PEERS_READY if self.blocking else CLEARED

    cdef int message(self, Call call, bint empty) except -1:
        return PEERS_READY


@cython.final
cdef class FramingDriver(Driver):
    """Adds the check to the driver of a backend that spans hosts.

    A message is a frame. A collective has an opening, which is all there is to a small one.
    """

    cdef Driver inner
    # A library may write to their memory after a failure, so `end` keeps both.
    cdef Link link
    cdef Opening opening

    def __init__(self, Link link not None, Opening opening not None):
        self.inner, self.link, self.opening = link.driver, link, opening
        super().__init__(self.inner.backend, self.inner.algorithms)
        self.polled, self.abort_wakes_callers = self.inner.polled, self.inner.abort_wakes_callers
        self.takes_batches, self.round_bytes = False, SLOW_ROUND_BYTES

    def end(self, bint orderly):
        self.let_go()
        self.inner.end(orderly)
        self.gave_up_buffers = self.inner.gave_up_buffers

    cdef int way_of(self, Operation op, Route *route, int64_t nbytes) except -1:
        if self.opening.can_carry(op, route, nbytes):
            return CARRIED
        return Driver.way_of(self, op, route, nbytes)

    cdef object collective(
        self, Operation op, Arguments *given, object x_holder, object out_holder, Memory memory,
        Call call,
    ):
        if call is None and given.route.way != CARRIED:
            return Driver.collective(self, op, given, x_holder, out_holder, memory, None)
        # A thread that a dying peer leaves inside Gloo may never come back, so it stays a worker's.
        given.block &= self.polled
        self.opening.start(op, given, call)
        cdef object steps = self.opening
        if given.route.way not in (NOTHING, CARRIED):
            steps = steps_of(self.open_and_run(op, x_holder, out_holder, memory))
        return None if poll(steps) == POLL_DONE else steps

    def open_and_run(self, Operation op, x_holder, out_holder, Memory memory):
        yield self.opening
        yield Driver.collective(self, op, self.opening.origin, x_holder, out_holder, memory, None)

    cdef object call(self, object method, tuple arguments, bint block):
        return self.inner.call(method, arguments, block)

    cdef object post(self, object sends, object recvs, object stream, bint block):
        return self.inner.post(sends, recvs, stream, block)

    cdef object message(
        self, Call call, Span *span, object holder, object expected, Memory memory, bint block
    ):
        if call.op.sending:
            return self.link.send(call, span, holder, memory.stream)
        return self.link.receive(call, span, holder, memory.stream)


@cython.final
cdef class WireArrivals(Arrivals):
    """It asks the library for the slot that starts every message."""

    cdef Link link
    cdef Health health

    @staticmethod
    def can_watch(driver):
        return type(driver) is FramingDriver and (<FramingDriver>driver).link.wire != NULL

    def __init__(self, FramingDriver driver not None, Health health not None):
        self.link, self.health = driver.link, health

    cpdef bint has_message(self, int peer, uint64_t number) except -1:
        cdef int found = False, code
        if not try_lock(self.health):
            return False
        with nogil:
            code = self.link.wire.probe(self.link.wire, peer, &found)
        unlock(self.health)
        if code:
            self.link.backend._check(code)
        return found
