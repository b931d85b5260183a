"""Frames, which let a call's signature travel on any backend with no length ever in doubt.

A frame is a slot, whose length doesn't depend on the call: a header, and the payload if there is
room. Any other payload follows as a message of its own, which is received only once the header has
given its length. On a wire (`include/wire.h`) only what a slot holds is sent, so it can be long.
"""

cimport cython
from libc.stdint cimport uint64_t
from libc.string cimport memcpy, memset
from span cimport Span

from anycomm._core.buffer cimport UINT8, Buffer, allocate, buffer_of, part
from anycomm._core.call_log cimport Call
from anycomm._core.drivers cimport Driver
from anycomm._core.steps cimport Steps, WireHandle, steps_of

from anycomm._core.checker import CallsDiffer

cdef enum Stage:
    BEFORE_TURN
    BEFORE_SLOT
    AFTER_SLOT
    AFTER_BODY


@cython.final
cdef class Inbox:
    """The slot for one peer's messages. Receives take turns in it, since each may have a body."""

    cdef Buffer slot
    cdef uint64_t issued, served


@cython.final
cdef class Turn:
    cdef Inbox inbox
    cdef uint64_t ticket

    def done(self):
        return self.inbox.served == self.ticket


@cython.final
cdef class Receive(Steps):
    """The steps of one of the program's own receives."""

    cdef Link link
    cdef Inbox inbox
    cdef Call call
    cdef Span span
    cdef object holder, stream
    cdef Stage stage

    cdef object resume(self):
        cdef Inbox inbox = self.inbox
        cdef Header *header = <Header *>inbox.slot.data
        cdef Turn turn
        if self.stage == BEFORE_TURN:
            self.stage, inbox.issued = BEFORE_SLOT, inbox.issued + 1
            if inbox.served != inbox.issued - 1:
                turn = Turn.__new__(Turn)
                turn.inbox, turn.ticket = inbox, inbox.issued - 1
                return turn
        if self.stage == BEFORE_SLOT:
            self.stage = AFTER_SLOT
            return self.link.swap(None, inbox.slot, self.call.peer, False)
        if self.stage == AFTER_BODY:
            return self
        if header.signature != self.call.signature or header.nbytes != self.span.nbytes:
            raise CallsDiffer(self.call)
        handle = self
        if header.nbytes > self.link.room:
            body = buffer_of(&self.span, self.holder, UINT8)
            handle = self.link.driver.post((), ((body, self.call.peer),), self.stream, False)
        elif header.nbytes:
            memcpy(self.span.data, &header[1], header.nbytes)
        self.stage, inbox.served = AFTER_BODY, inbox.served + 1
        return handle


@cython.final
cdef class Link:
    """Frames on one channel. A slot has `room` for a payload, or `wire_room` on a wire."""

    def __init__(self, Driver driver not None, size_t room, size_t wire_room):
        self.driver, self.room, self.inboxes = driver, room, [None] * driver.size
        if driver.wire != NULL:
            self.wire, self.backend, self.room = driver.wire, driver.backend, wire_room
        self.outbox = self.new_slot()

    cdef Buffer new_slot(self):
        return allocate(sizeof(Header) + self.room)

    cdef inline size_t sent_bytes(self, Header *header) noexcept:
        if self.wire == NULL:
            return sizeof(Header) + self.room
        return sizeof(Header) + (header.nbytes if header.nbytes <= self.room else 0)

    cdef void fill(self, Buffer slot, Header *header, const char *payload) noexcept:
        cdef size_t held = header.nbytes if header.nbytes <= self.room else 0
        memcpy(slot.data, header, sizeof(Header))
        if held:
            memcpy(slot.data + sizeof(Header), payload, held)
        held += sizeof(Header)
        memset(slot.data + held, 0, self.sent_bytes(header) - held)

    cdef object swap(self, Buffer outgoing, Buffer incoming, int peer, bint alone):
        """Start sending a slot, receiving one, or both. `alone`: nothing else is in flight."""
        cdef size_t nbytes = sizeof(Header) + self.room
        cdef WireHandle handle
        if self.wire == NULL:
            sends = () if outgoing is None else ((part(outgoing, 0, nbytes, UINT8), peer),)
            recvs = () if incoming is None else ((part(incoming, 0, nbytes, UINT8), peer),)
            if alone:
                return self.driver.swap(sends, recvs)
            return self.driver.post(sends, recvs, 0, False)
        handle = WireHandle.__new__(WireHandle)
        handle.wire, handle.backend = self.wire, self.backend
        cdef Span sent = Span(NULL, 0, NULL), received = sent
        if outgoing is not None:
            sent = Span(outgoing.data, self.sent_bytes(<Header *>outgoing.data), NULL)
        if incoming is not None:
            received = Span(incoming.data, nbytes, NULL)
        return None if handle.start(&sent, &received, peer) else handle

    cdef object send(self, Call call, Span *span, object holder, object stream):
        """Start one of the program's own messages. Both its parts are posted now, in order."""
        cdef Header header = Header(call.signature, span.nbytes, 0, 0)
        cdef Buffer outbox = self.outbox
        cdef Buffer slot = allocate(self.sent_bytes(&header)) if outbox is None else outbox
        self.outbox = body = None
        self.fill(slot, &header, span.data)
        first = self.swap(slot, None, call.peer, False)
        if span.nbytes > self.room:
            data = buffer_of(span, holder, UINT8)
            body = self.driver.post(((data, call.peer),), (), stream, False)
        if first is not None:
            return steps_of(self.sending(slot, slot is outbox, first, body))
        self.outbox = outbox
        return body

    def sending(self, Buffer slot, bint is_outbox, first, body):
        yield first
        if is_outbox:
            self.outbox = slot
        yield body

    cdef object receive(self, Call call, Span *span, object holder, object stream):
        """Post the slot, but don't poll it. The peer's data could start before this rank's own
        sends were posted, and MPI on TCP would then carry the two directions in turn."""
        cdef Receive steps = Receive.__new__(Receive)
        cdef Inbox inbox = self.inboxes[call.peer]
        if inbox is None:
            inbox = Inbox.__new__(Inbox)
            inbox.slot = self.new_slot()
            self.inboxes[call.peer] = inbox
        steps.link, steps.inbox, steps.call = self, inbox, call
        steps.span, steps.holder, steps.stream = span[0], holder, stream
        steps.handle = steps.resume()
        return steps
