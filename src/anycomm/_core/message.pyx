"""The request of a send, a receive or an exchange, and the queues of each peer and direction."""

cimport cython
from span cimport Span
from wait cimport POLL_DONE, POLL_IDLE

from anycomm._core.arguments cimport check_apart, item_name, rank_of, source_of, target_of
from anycomm._core.buffer cimport UINT8, Buffer, allocate, buffer_of, span_of
from anycomm._core.call_log cimport Call, new_call
from anycomm._core.checker cimport PEERS_READY, PENDING, Checker
from anycomm._core.drivers cimport Driver, takes
from anycomm._core.operations cimport RECV, SEND, Operation
from anycomm._core.request cimport (
    CHECKING, DELIVERING, RUNNING, Executor, Queue, Request, is_mine, reclaim, take_number,
)
from anycomm._core.staging cimport HOST_MEMORY, Memory
from anycomm._core.steps cimport CANNOT_SLEEP, FINISHED, poll
from anycomm._core.view cimport Array, to_write, view_in

from collections.abc import Iterable

from anycomm._core.checker import CallsDiffer
from anycomm._errors import is_interruption

cdef list SENDS = ["sends[{}]"], SEND_PEERS = ["the peer of sends[{}]"]
cdef list RECVS = ["recvs[{}]"], RECV_PEERS = ["the peer of recvs[{}]"]


@cython.final
@cython.no_gc
@cython.freelist(16)
cdef class Transfer:
    """One message of a request."""


cdef inline Buffer data_of(Transfer transfer):
    return buffer_of(&transfer.span, transfer.holder, UINT8)


cdef inline Memory memory_of(Request request):
    return HOST_MEMORY if request.staging is None else request.staging.memory


@cython.final
cdef class Messages(Request):
    """One call's messages. It is complete when all of them are."""

    cdef int add(self, Call call, Span span, object holder) except -1:
        cdef Transfer transfer = self.first if self.last is None else None
        if transfer is None:
            transfer = Transfer.__new__(Transfer)
        transfer.call, transfer.span, transfer.holder = call, span, holder
        transfer.tried_early = transfer.posted = transfer.finished = False
        transfer.queue = queue_of(self.executor, call.peer, call.op.sending)
        if self.last is None:
            self.first, self.call = transfer, call
        else:
            self.last.sibling = transfer
        self.last = transfer
        self.unfinished += 1
        self.unposted += call.peer != self.executor.rank
        self.nbytes += span.nbytes
        return 0

    cdef int enqueue(self) except -1:
        cdef Transfer transfer = self.first
        while transfer is not None:
            transfer.request = self
            transfer.queue.push(transfer)
            take_number(self.executor, transfer.call)
            transfer = transfer.sibling
        return 0

    cdef bint is_queued(self) noexcept:
        return self.unfinished or self.queue is not None

    cdef int advance(self) except -1:
        cdef Transfer transfer = self.first
        cdef MessageQueue latest = None
        cdef int moved = False
        if not self.unfinished:
            return Request.advance(self)
        # A poll may copy a whole message, so the first time it only posts. Or the peer would sit
        # idle, waiting for the messages that this rank has yet to post.
        cdef bint polls = self.advanced
        self.advanced = True
        while transfer is not None and self.unfinished:
            if not transfer.finished and transfer.queue is not latest:
                latest = transfer.queue
                moved |= latest.post_and_finish(polls)
                # A library may finish a small message while a large one ahead of it still waits.
                if polls and transfer.handle is not None and latest.first is not transfer and is_mine(self):
                    moved |= finish_if_done(transfer)
            transfer = transfer.sibling
        return moved

    cdef int run(self) except -1:
        return POLL_IDLE if self.unfinished else POLL_DONE

    cdef void drop_buffers(self) noexcept:
        cdef Transfer transfer = self.first
        self.staging = self.last = None
        while transfer is not None:  # unlinked one at a time, so that freeing them doesn't recurse
            transfer.holder = transfer.expected = None
            transfer.sibling, transfer = None, transfer.sibling

    cdef bint sleep(self, double seconds, double idle) except -1:
        cdef Transfer transfer = self.first
        if not self.unfinished or self.phase < CHECKING:
            return Request.sleep(self, seconds, idle)
        while transfer.finished:
            transfer = transfer.sibling
        if transfer.posted and transfer.queue.first.request is not self:
            seconds = min(seconds, idle / 16)  # it may finish before the head of its queue
        return transfer.queue.sleep(seconds, idle)

    cpdef list calls(self):
        cdef list unfinished = []
        cdef Transfer transfer = self.first
        while transfer is not None:
            if not transfer.finished:
                unfinished.append(transfer.call)
            transfer = transfer.sibling
        return unfinished or Request.calls(self)


cdef int finish_if_done(Transfer transfer) except -1:
    """Poll a posted transfer; true if it has now finished."""
    cdef Messages request = transfer.request
    if transfer.handle is not None:
        request.executor.health.running = <void *>request
        if poll(transfer.handle) != POLL_DONE:
            return False
    transfer.finished, transfer.handle = True, None
    request.unfinished -= 1
    if not request.unfinished:
        request.step()
    return True


cdef inline bint is_loaded(Messages request) except -1:
    """Whether this thread may post the request's messages now."""
    if request.phase < CHECKING:
        request.step()
    return request.phase >= CHECKING and is_mine(request)


@cython.final
cdef class MessageQueue(Queue):
    """The messages to or from one peer: those that are posted, then those that wait for their check."""

    cdef bint is_empty(self) noexcept:
        return self.first is None

    cdef int push(self, Transfer transfer) except -1:
        self.length += 1
        if self.unposted is None:
            self.unposted = transfer
        if self.first is None:
            self.first = self.last = transfer
            return self.executor.activate(self)
        self.last.next = transfer
        self.last = transfer
        return 0

    cdef int check_unreserved(self) except -1:
        if self.reserved:
            doing = "sending an object to" if self.sending else "receiving an object from"
            raise RuntimeError(f"another thread is {doing} rank {self.peer}; wait until it is done")
        return 0

    cdef void pop(self) noexcept:
        cdef Transfer head = self.first
        if self.unposted is head:
            self.unposted = head.next
        self.first, head.next = head.next, None
        self.length -= 1
        if self.first is None:
            self.last = None
            self.executor.active -= 1
        head.request = None

    cdef int advance(self) except -1:
        return self.post_and_finish(True)

    cdef int post_and_finish(self, bint polls) except -1:
        if self.peer == self.executor.rank:
            return self.match_own()
        cdef Transfer head
        cdef int moved = False
        while True:
            while self.first is not self.unposted:
                head = self.first
                if not head.finished and not (
                    (polls or head.handle is None) and is_mine(head.request) and finish_if_done(head)
                ):
                    break
                self.pop()
                moved = True
            if self.unposted is None or not self.post_cleared():
                return moved
            moved = True

    cdef int post_cleared(self) except -1:
        """Post the next request's messages, as far as they are cleared; true if there were any."""
        cdef Transfer first = self.unposted
        cdef Messages request = first.request
        cdef Checker checker = self.executor.checker
        cdef Driver driver = self.executor.message_driver
        if not is_loaded(request):
            return False
        self.executor.health.running = <void *>request
        # While the library blocks, nothing else on the communicator can advance.
        cdef bint alone = request.owner != NULL and self.executor.active == 1 and self.length == 1
        cdef int verdict = checker.message(first.call, not first.span.nbytes)
        if verdict == PENDING and alone and checker.is_barrier and not first.tried_early:
            first.tried_early = True
            if first.span.nbytes and not self.sending:
                first.expected = driver.expect(&first.span, first.holder, self.peer)
                request.phase = RUNNING
            if checker.spin(first.call):  # the peer is usually a moment away
                verdict = checker.message(first.call, not first.span.nbytes)
        if verdict == PENDING:
            return False
        request.phase = RUNNING
        self.mark_posted(first)
        if driver.stream_ordered or (driver.takes_batches and self.is_next_cleared(request)):
            self.post_batch(first)
        else:
            first.handle = driver.message(
                first.call, &first.span, first.holder, first.expected, memory_of(request),
                alone and verdict == PEERS_READY,
            )
        checker.posted(first.call)
        return True

    cdef inline void mark_posted(self, Transfer transfer) noexcept:
        transfer.posted, self.unposted = True, transfer.next
        transfer.request.unposted -= 1

    cdef bint is_next_cleared(self, Messages request) except -1:
        cdef Transfer transfer = self.unposted
        return (
            transfer is not None and transfer.request is request
            and self.executor.checker.message(transfer.call, not transfer.span.nbytes) != PENDING
        )

    cdef int post_batch(self, Transfer first) except -1:
        """The first one's handle stands for all."""
        cdef Messages request = first.request
        cdef Driver driver = self.executor.message_driver
        cdef list buffers = [data_of(first)]
        cdef bint cleared = not driver.stream_ordered or self.is_next_cleared(request)
        while cleared:
            transfer = self.unposted
            buffers.append(data_of(transfer))
            self.mark_posted(transfer)
            cleared = self.is_next_cleared(request)
        batch = [(data, self.peer) for data in buffers if data.nbytes]
        sends, recvs = (batch, []) if self.sending else ([], batch)
        if driver.stream_ordered:  # a call's messages are one group, or each could wait for the next
            sends, recvs = (request.sends or []) + sends, (request.recvs or []) + recvs
            request.sends, request.recvs = sends, recvs
            if request.unposted:
                return 0
            request.sends = request.recvs = None
        if sends or recvs:
            first.handle = driver.post(sends, recvs, memory_of(request).stream, False)
        return 0

    cdef int match_own(self) except -1:
        """Pair this rank's messages to itself."""
        cdef MessageQueue sends = queue_of(self.executor, self.peer, True)
        cdef MessageQueue recvs = queue_of(self.executor, self.peer, False)
        cdef Transfer send, recv
        cdef int moved = False
        while sends.first is not None and recvs.first is not None:
            send, recv = sends.first, recvs.first
            if not (is_loaded(send.request) and is_loaded(recv.request)):
                break
            self.executor.health.running = <void *>recv.request
            if send.call.signature != recv.call.signature:
                raise CallsDiffer(send.call, recv.call)
            memory = memory_of(recv.request)
            (memory_of(send.request) if memory is HOST_MEMORY else memory).copy(data_of(recv), data_of(send))
            finish_if_done(send)
            finish_if_done(recv)
            sends.pop()
            recvs.pop()
            moved = True
        return moved

    cdef bint sleep(self, double seconds, double idle) except -1:
        cdef Transfer head = self.first
        if self.peer == self.executor.rank or not is_mine(head.request):
            return False
        if not head.posted:
            if head.request.phase < CHECKING:
                return False
            return self.executor.checker.sleep(head.call, seconds, idle)
        cdef int slept = self.executor.sleep_on(head.request, head.handle, seconds, idle)
        if slept == FINISHED:
            head.handle = None
        return slept != CANNOT_SLEEP

    cdef list requests(self):
        cdef list found = []
        cdef Transfer transfer = self.first
        while transfer is not None:
            found.append(transfer.request)
            transfer = transfer.next
        return found

    cdef void clear(self) noexcept:
        while self.first is not None:
            self.pop()


cdef MessageQueue queue_of(Executor executor, int peer, bint sending):
    cdef MessageQueue queue = <MessageQueue>executor.message_queues[2 * peer + sending]
    if queue is None:
        queue = MessageQueue.__new__(MessageQueue)
        queue.executor, queue.peer, queue.sending = executor, peer, sending
        if executor.message_queues[2 * peer + sending] is None:  # allocating may switch threads
            executor.message_queues[2 * peer + sending] = queue
        queue = <MessageQueue>executor.message_queues[2 * peer + sending]
    return queue


# Preparing

cdef Messages new_messages(Executor executor, bint blocking):
    cdef Messages request = <Messages>executor.spare_messages
    if blocking and reclaim(request):
        request.advanced = False
        if request.first is not None and request.first.request is not None:
            request.first = None  # it finished out of turn, and is still in its queue
        return request
    request = Messages.__new__(Messages)
    request.executor = executor
    if blocking:
        executor.spare_messages = request
    return request


cdef inline int add_array(Messages request, Operation op, Array *array, holder, int peer) except -1:
    request.add(new_call(op, array.code, array.ndim, array.dims, -1, -1, peer), array.span, holder)
    return request.last.queue.check_unreserved()


cdef int stage(Messages request) except -1:
    """Give the backend copies of the arrays that it can't use where they lie."""
    cdef list views = []
    cdef Buffer data
    cdef Transfer transfer = request.first
    while transfer is not None:
        views.append(view_in(transfer.holder))
        transfer = transfer.sibling
    request.staging = staging = request.executor.staging_for(request.executor.message_driver, views, True)
    transfer = request.first
    for view in views:
        data = staging.source(view) if transfer.queue.sending else staging.target(view, False)
        transfer.span, transfer.holder = span_of(data), data
        transfer = transfer.sibling
    return 0


cdef Messages prepare_message(Executor executor, Operation op, array, peer, bint blocking):
    cdef int other = rank_of(peer, "dst" if op.sending else "src", executor.size)
    cdef Array found
    if op.sending:
        holder = source_of(array, "x", executor.device, &found)
    else:
        holder = target_of(array, "out", executor.device, &found)
    if other == executor.rank:
        check_own(executor, op.sending, not op.sending, blocking)
    cdef Messages request = new_messages(executor, blocking)
    add_array(request, op, &found, holder, other)
    if not takes(executor.message_driver, &found):
        stage(request)
    if not op.sending:
        request.result = to_write(holder)
    return request


cdef tuple pairs_in(object pairs, str name):
    if type(pairs) is list:
        return tuple(<list>pairs)
    if not isinstance(pairs, tuple) and not isinstance(pairs, Iterable):
        raise TypeError(f"{name} is a list of (array, peer) pairs")
    return tuple(pairs)


cdef int add_pairs(Messages request, Operation op, tuple pairs, Array *arrays) except -1:
    """Add one argument of an exchange, and describe its arrays. Gives how many name this rank."""
    cdef Executor executor = request.executor
    cdef Py_ssize_t index
    cdef int peer, own = 0
    for index in range(len(pairs)):
        pair = pairs[index]
        if not isinstance(pair, (tuple, list)) or len(pair) != 2:
            raise TypeError(f"{op.name}s is a list of (array, peer) pairs")
        array, rank = pair
        peer = rank_of(rank, item_name(SEND_PEERS if op.sending else RECV_PEERS, index), executor.size)
        if op.sending:
            holder = source_of(array, item_name(SENDS, index), executor.device, &arrays[index])
        else:
            holder = target_of(array, item_name(RECVS, index), executor.device, &arrays[index])
            (<list>request.result).append(to_write(holder))
        add_array(request, op, &arrays[index], holder, peer)
        own += peer == executor.rank
    return own


cdef Messages prepare_exchange(Executor executor, sends, recvs, bint blocking):
    cdef tuple outward = pairs_in(sends, "sends"), inward = pairs_in(recvs, "recvs")
    cdef int count = len(outward) + len(inward), index
    cdef Array[8] few
    cdef Array *arrays = few
    if count > 8:
        many = allocate(count * sizeof(Array))
        arrays = <Array *>many.data
    cdef Messages request = new_messages(executor, blocking and count > 0)
    request.result = []
    cdef int to_self = add_pairs(request, SEND, outward, arrays)
    check_own(executor, to_self, add_pairs(request, RECV, inward, arrays + len(outward)), blocking)
    check_apart(arrays, count, len(outward))
    for index in range(count):
        if not takes(executor.message_driver, &arrays[index]):
            stage(request)
            break
    return request


cdef int check_own(Executor executor, int sends, int recvs, bint blocking) except -1:
    """A call that must finish before it returns needs a match for its messages to this rank."""
    if not (sends or recvs) or not (blocking or executor.message_driver.stream_ordered):
        return 0
    cdef Py_ssize_t surplus = sends - recvs
    surplus += queue_of(executor, executor.rank, True).length
    surplus -= queue_of(executor, executor.rank, False).length
    if surplus and (sends if surplus > 0 else recvs):
        raise ValueError(
            f"rank {executor.rank} is its own peer, with nothing to match the message, so the call "
            "could never return; put the send and the receive in one exchange"
        )
    return 0


cdef object refuse_message(Executor executor, object error):
    """What to raise for an exception that came before a message was submitted.

    A bad argument sends nothing, and leaves the communicator usable. An interruption breaks it:
    the program may go on to its next message, which the peer would take for this one.
    """
    try:
        if not is_interruption(error):
            return error
    except BaseException as second:
        error = second
    return executor.fail(error, None, False)
