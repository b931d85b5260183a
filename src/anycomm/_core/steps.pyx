"""Polls handles: a backend's own, a compiled channel's, a wire's, or steps that give them."""

cimport cython
from span cimport Span
from wait cimport (
    POLL_DONE, POLL_IDLE, POLL_MOVED, add_sleeper, clock_now, poll_eagerly, poll_while_moving,
    remove_sleeper, sleep_until, spin_on,
)

from anycomm._core.buffer cimport RELEASE_GIL_BYTES

from anycomm._core.checker import CallsDiffer


cdef class Steps:
    """A generator as a handle. It yields each handle that it must wait for, or None."""

    def __init__(self, generator):
        self.generator = iter(generator)

    def done(self):
        return poll(self) == POLL_DONE

    cdef object resume(self):
        """The next handle to wait for, or None; `self` if there is no more to do."""
        return next(self.generator, self)


cdef Steps steps_of(object generator):
    cdef Steps steps = Steps.__new__(Steps)
    steps.generator = generator
    return steps


cdef int poll(object handle) except -1:
    if type(handle) is CompiledHandle:
        return (<CompiledHandle>handle).poll(False)
    if type(handle) is WireHandle:
        return POLL_DONE if (<WireHandle>handle).poll(0) else POLL_IDLE
    if not isinstance(handle, Steps):
        return POLL_DONE if handle.done() else POLL_IDLE
    cdef Steps steps = <Steps>handle
    cdef int state, moved = POLL_IDLE
    while True:
        if steps.handle is not None:
            state = poll(steps.handle)
            if state != POLL_DONE:
                return state or moved
        steps.handle = None
        handle = steps.resume()
        if handle is steps:
            return POLL_DONE
        steps.handle, moved = handle, POLL_MOVED


cdef Steps innermost(object handle):
    """The Steps within `handle` that wait for another kind of handle; None if it is not Steps."""
    cdef Steps steps = None
    while isinstance(handle, Steps):
        steps = <Steps>handle
        handle = steps.handle
    return steps


@cython.final
@cython.no_gc
@cython.freelist(16)
cdef class WireHandle:
    """A handle on a send, a receive or both. Its methods give true once they are complete."""

    cdef int test(self) noexcept nogil:
        cdef int code = 0, flag = True
        while self.finished < self.count and flag and not code:
            code = self.wire.test(&self.requests[self.finished], &flag)
            self.finished += flag != 0
        return code

    cdef bint start(self, Span *sent, Span *received, int peer) except -1:
        """The send goes first, since the peer may be waiting. A receive is not yet polled."""
        cdef Wire *wire = self.wire
        cdef int code = 0
        with nogil:
            if sent.nbytes:
                self.count = 1
                code = wire.start(wire, True, sent.data, sent.nbytes, peer, self.requests)
                code = code or self.test()
            if received.nbytes and not code:
                code = wire.start(
                    wire, False, received.data, received.nbytes, peer, &self.requests[self.count]
                )
                self.count += 1
        return self.outcome(code)

    cdef bint poll(self, double seconds) except -1:
        """Poll once, or for that long."""
        cdef double end = clock_now() + seconds if seconds else 0
        with nogil:
            code = self.test()
            while end and not code and self.finished < self.count and clock_now() < end:
                code = self.test()
        return self.outcome(code)

    cdef inline bint outcome(self, int code) except -1:
        if code:
            self.backend._check(code)
        return self.finished == self.count


@cython.final
@cython.no_gc
@cython.freelist(16)
cdef class CompiledHandle:
    """A handle on a compiled channel's collective, or on one of its messages.

    `call` is set if the channel compares its signature.
    """

    cdef inline bint is_light(self) noexcept:
        """Whether a poll is over too soon to be worth giving up the GIL for."""
        return self.nbytes + self.channel.posted_bytes < RELEASE_GIL_BYTES

    cdef int poll(self, bint spin) except -1:
        cdef int state, moved = POLL_IDLE
        if self.message.finished:
            return POLL_DONE
        if self.is_light():
            state = self.function(self.subject)
            while state != POLL_DONE:
                moved |= state
                if state == POLL_IDLE and not spin:
                    return moved
                if spin:
                    state = spin_on(self.function, self.subject)
                else:
                    state = self.function(self.subject)
                spin &= state != POLL_IDLE
        else:
            with nogil:
                state = poll_while_moving(self.function, self.subject)
        if self.channel.differs or self.message.differs or self.channel.error:
            if self.call is not None and not self.channel.error:
                raise CallsDiffer(self.call)
            self.backend._check(self.message.peer if self.message.differs else -1)
        return state

    cdef bint poll_until_idle(self, double seconds, double idle) noexcept:
        """Wait without sleeping. If it gives true, `sleep` must follow, which needs no lock."""
        if self.is_light() and spin_on(self.function, self.subject) != POLL_IDLE:
            return False
        with nogil:
            self.end = clock_now() + seconds
            if poll_eagerly(self.function, self.subject, self.end, idle) != POLL_IDLE:
                return False
            self.wakes = add_sleeper(self.word)
            if self.function(self.subject) == POLL_IDLE:
                return True
            remove_sleeper(self.word)
            return False

    cdef void sleep(self) noexcept:
        with nogil:
            sleep_until(self.word, self.wakes, self.end)
            remove_sleeper(self.word)
