"""The driver of a backend that has a compiled channel (`include/compiled_channel.h`)."""

cimport cython
from compiled_channel cimport (
    COMPILED_CHANNEL_CAPSULE, OP_BARRIER, CollectiveCall, CompiledChannel, Message,
)
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid
from libc.stdint cimport uint64_t
from span cimport Span
from wait cimport POLL_DONE, Poll, WaitWord, wake_sleepers

from anycomm._core.arrivals cimport Arrivals
from anycomm._core.buffer cimport span_of
from anycomm._core.call_log cimport Call
from anycomm._core.drivers cimport NOTHING, Arguments, Driver
from anycomm._core.operations cimport Operation
from anycomm._core.staging cimport Memory
from anycomm._core.steps cimport CompiledHandle, steps_of


@cython.final
cdef class CompiledDriver(Driver):
    """With `checks`, the channel compares each call's signature before it writes anything.

    Here `block` only lets a small call spin for a few microseconds before it gives a handle.
    """

    cdef CompiledChannel *channel
    cdef bint checks
    cdef CompiledHandle running  # on the collective, since one runs at a time
    cdef CompiledHandle spare    # for the next message, which may finish at once

    @staticmethod
    def can_drive(backend):
        return PyCapsule_IsValid(getattr(backend, "_compiled", None), COMPILED_CHANNEL_CAPSULE)

    def __init__(self, backend, bint checks):
        super().__init__(backend, None)
        self.channel = <CompiledChannel *>PyCapsule_GetPointer(
            backend._compiled, COMPILED_CHANNEL_CAPSULE
        )
        self.checks, self.takes_strided, self.takes_batches = checks, True, False
        self.running = self.new_handle(self.channel.poll_collective, self.channel.collective_word)
        self.running.subject, self.polls_are_final = self.channel, True

    def wake(self):
        if self.backend is not None:
            wake_sleepers(self.channel.collective_word)
            wake_sleepers(self.channel.message_word)

    def end(self, bint orderly):
        self.running = self.spare = None
        super().end(orderly)

    cdef CompiledHandle new_handle(self, Poll function, WaitWord *word):
        cdef CompiledHandle handle = CompiledHandle.__new__(CompiledHandle)
        handle.backend, handle.channel = self.backend, self.channel
        handle.function, handle.subject, handle.word = function, &handle.message, word
        return handle

    cdef inline uint64_t signature_of(self, Call call) noexcept:
        return call.signature if self.checks and call is not None else 0

    cdef object collective(
        self, Operation op, Arguments *given, object x_holder, object out_holder, Memory memory,
        Call call,
    ):
        cdef CollectiveCall started = CollectiveCall(
            op.index, given.root, given.route.code, given.route.reduction, self.signature_of(call),
            given.x, given.out,
        )
        if given.route.way == NOTHING:  # but for the check
            if not started.signature:
                return None
            started.op = OP_BARRIER
        self.running.nbytes = given.x.nbytes + given.out.nbytes
        self.running.call = call if started.signature else None
        self.channel.start_collective(self.channel, &started)
        if given.block and self.running.is_light() and self.running.poll(True) == POLL_DONE:
            return None
        return self.running

    cdef object start_message(self, Call call, Span *span, int peer, bint sending, bint block):
        if self.spare is None:
            self.spare = self.new_handle(self.channel.poll_message, self.channel.message_word)
        cdef Message *message = &self.spare.message
        message.span, message.signature = span[0], self.signature_of(call)
        message.peer, message.sending = peer, sending
        self.channel.post(self.channel, message)
        if message.finished:
            return None
        self.spare.call = call if message.signature else None
        if block and self.spare.is_light() and self.spare.poll(True) == POLL_DONE:
            return None
        handle, self.spare = self.spare, None
        return handle

    cdef object message(
        self, Call call, Span *span, object holder, object expected, Memory memory, bint block
    ):
        return self.start_message(call, span, call.peer, call.op.sending, block)

    cdef object post(self, object sends, object recvs, object stream, bint block):
        cdef list handles = []
        cdef Span span
        for sending, transfers in ((True, sends), (False, recvs)):
            for data, peer in transfers:
                span = span_of(data)
                handles.append(self.start_message(None, &span, peer, sending, False))
        return steps_of(iter(handles))  # a poll of any advances all


@cython.final
cdef class ChannelArrivals(Arrivals):
    """It looks at the next piece that the peer has written."""

    cdef CompiledChannel *channel

    def __init__(self, CompiledDriver driver not None):
        self.channel, self.word = driver.channel, driver.channel.message_word

    cpdef bint has_message(self, int peer, uint64_t number) except -1:
        return self.channel.has_message(self.channel, peer)
