"""The request of a send, a receive or an exchange, and the queues of each peer and direction."""

cimport cython
from wait cimport POLL_DONE, POLL_IDLE

from anycomm._core.arguments cimport check_apart, rank_of, source_of, target_of
from anycomm._core.buffer cimport UINT8, Buffer
from anycomm._core.call_log cimport Call, new_call
from anycomm._core.checker cimport PEERS_READY, PENDING, Checker
from anycomm._core.drivers cimport Driver
from anycomm._core.operations cimport RECV, SEND, Operation
from anycomm._core.request cimport (
    CHECKING, DELIVERING, RUNNING, Executor, Queue, Request, is_mine, is_plain,
)
from anycomm._core.staging cimport HOST_MEMORY, Memory
from anycomm._core.steps cimport CANNOT_SLEEP, FINISHED, poll
from anycomm._core.view cimport View

from collections.abc import Iterable

from anycomm._core.checker import CallsDiffer
from anycomm._device import CPU as _CPU
from anycomm._errors import is_interruption

cdef object CPU = _CPU


@cython.final
@cython.no_gc
@cython.freelist(16)
cdef class Transfer:
    """One message of a request."""


cdef inline Memory memory_of(Request request):
    return HOST_MEMORY if request.staging is None else request.staging.memory


@cython.final
cdef class Messages(Request):
    """One call's messages. It is complete when all of them are."""

    cdef int add(self, Call call, Buffer data) except -1:
        cdef Transfer transfer = Transfer.__new__(Transfer)
        transfer.call, transfer.data = call, data
        transfer.queue = queue_of(self.executor, call.peer, call.op.sending)
        if self.first is None:
            self.first, self.call = transfer, call
        else:
            self.last.sibling = transfer
        self.last = transfer
        self.unfinished += 1
        self.unposted += call.peer != self.executor.rank
        self.nbytes += data.nbytes
        return 0

    cdef int enqueue(self) except -1:
        cdef Transfer transfer = self.first
        while transfer is not None:
            transfer.request = self
            transfer.queue.push(transfer)
            self.executor.number(transfer.call)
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
        while transfer is not None and self.unfinished:
            if not transfer.finished and transfer.queue is not latest:
                latest = transfer.queue
                moved |= latest.advance()
                # A library may finish a small message while a large one ahead of it still waits.
                if transfer.handle is not None and latest.first is not transfer and is_mine(self):
                    moved |= finish_if_done(transfer)
            transfer = transfer.sibling
        return moved

    cdef int run(self) except -1:
        return POLL_IDLE if self.unfinished else POLL_DONE

    cdef void drop_buffers(self) noexcept:
        cdef Transfer transfer
        self.staging = self.last = None
        while self.first is not None:  # one at a time, so that freeing them doesn't recurse
            transfer = self.first
            self.first, transfer.sibling = transfer.sibling, None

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
        request.executor.health.inside = request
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
        if self.peer == self.executor.rank:
            return self.match_own()
        cdef Transfer head
        cdef int moved = False
        while True:
            while self.first is not self.unposted:
                head = self.first
                if not (head.finished or (is_mine(head.request) and finish_if_done(head))):
                    break
                self.pop()
                moved = True
            if self.unposted is None or not self.post_cleared():
                return moved
            moved = True

    cdef int post_cleared(self) except -1:
        """Post the next request's messages, as far as they are cleared; true if there were any."""
        cdef Transfer first = self.unposted, transfer = first
        cdef Messages request = first.request
        cdef Checker checker = self.executor.checker
        cdef Driver driver = self.executor.message_driver
        if not is_loaded(request):
            return False
        self.executor.health.inside = request
        # While the library blocks, nothing else on the communicator can advance.
        cdef bint alone = request.owner != NULL and self.executor.active == 1 and self.length == 1
        cdef int verdict = checker.message(first.call, not first.data.nbytes)
        if verdict == PENDING:
            if alone and checker.is_barrier and not (self.sending or first.tried_early):
                first.tried_early = True
                if first.data.nbytes and (expected := driver.expect(first.data, self.peer)):
                    first.expected, request.phase = expected, RUNNING
            return False
        request.phase = RUNNING
        batch = ((first.data, self.peer),) if first.data.nbytes else ()
        while True:
            transfer.posted = True
            request.unposted -= 1
            self.unposted = transfer = transfer.next
            if (
                transfer is None or transfer.request is not request
                or checker.message(transfer.call, not transfer.data.nbytes) == PENDING
            ):
                break
            if transfer.data.nbytes:
                batch = list(batch) if type(batch) is tuple else batch
                batch.append((transfer.data, self.peer))
        stream, block = memory_of(request).stream, alone and verdict == PEERS_READY
        if driver.stream_ordered:
            post_as_group(request, batch, self.sending)
        elif self.sending and batch:
            first.handle = driver.post(batch, (), stream, block)
        elif type(batch) is list:
            first.handle = driver.post((), batch, stream, False)
        elif batch:
            first.handle = driver.receive(first.data, self.peer, first.expected, stream, block)
        checker.posted(first.call)
        return True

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
            self.executor.health.inside = recv.request
            if send.call.signature != recv.call.signature:
                raise CallsDiffer(send.call, recv.call)
            memory = memory_of(recv.request)
            (memory_of(send.request) if memory is HOST_MEMORY else memory).copy(recv.data, send.data)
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
        cdef int slept = self.executor.sleep_on(head.request, head.handle, seconds)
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


cdef int post_as_group(Messages request, batch, bint sending) except -1:
    """On a stream a call's messages are enqueued together, or each could wait for the next."""
    if request.sends is None:
        request.sends, request.recvs = [], []
    (request.sends if sending else request.recvs).extend(batch)
    if not request.unposted:
        sends, recvs, request.sends, request.recvs = request.sends, request.recvs, None, None
        if sends or recvs:
            request.executor.message_driver.post(sends, recvs, memory_of(request).stream, False)
    return 0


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

cdef Messages new_messages(Executor executor):
    cdef Messages request = Messages.__new__(Messages)
    request.executor = executor
    return request


cdef inline int add_array(Messages request, Operation op, View view, int peer) except -1:
    cdef Buffer data
    if request.staging is None:
        data = view.flat(UINT8)
    else:
        data = request.staging.source(view) if op.sending else request.staging.target(view, False)
    request.add(new_call(op, view.code, view.ndim, view.dims, -1, -1, peer), data)
    request.last.queue.check_unreserved()
    if not op.sending:
        view.mark_written()
    return 0


cdef Messages prepare_message(Executor executor, Operation op, array, peer, bint blocking):
    cdef int other = rank_of(peer, "dst" if op.sending else "src", executor.size)
    cdef View view
    if op.sending:
        view = source_of(array, "x", executor.device)
    else:
        view = target_of(array, "out", executor.device)
    if other == executor.rank:
        check_own(executor, op.sending, not op.sending, blocking)
    cdef Messages request = new_messages(executor)
    if not (executor.message_driver.addresses_host and is_plain(view, CPU)):
        request.staging = executor.staging_for(executor.message_driver, [view], True)
    add_array(request, op, view, other)
    if not op.sending:
        request.result = array
    return request


# What an error calls each pair of an exchange, and its peer. Made once, since few are ever shown.
cdef list SEND_NAMES = [], RECV_NAMES = []


cdef tuple names_at(list names, str argument, Py_ssize_t index):
    while len(names) <= index:
        names.append((f"{argument}[{len(names)}]", f"the peer of {argument}[{len(names)}]"))
    return names[index]


cdef list pairs_in(object pairs, str name):
    cdef bint listed = isinstance(pairs, (list, tuple)) or isinstance(pairs, Iterable)
    cdef list found = list(pairs) if listed else [None]
    for pair in found:
        if not isinstance(pair, (tuple, list)) or len(pair) != 2:
            raise TypeError(f"{name} is a list of (array, peer) pairs")
    return found


cdef Messages prepare_exchange(Executor executor, sends, recvs, bint blocking):
    cdef list pairs = pairs_in(sends, "sends"), views = [], peers = [], names = []
    cdef Py_ssize_t count = len(pairs), index
    cdef int to_self = 0, from_self = 0, peer
    cdef bint plain = executor.message_driver.addresses_host
    cdef View view
    pairs += pairs_in(recvs, "recvs")
    for index in range(len(pairs)):
        pair = pairs[index]
        if index < count:
            name, peer_name = names_at(SEND_NAMES, "sends", index)
        else:
            name, peer_name = names_at(RECV_NAMES, "recvs", index - count)
        peer = rank_of(pair[1], peer_name, executor.size)
        if index < count:
            view = source_of(pair[0], name, executor.device)
            to_self += peer == executor.rank
        else:
            view = target_of(pair[0], name, executor.device)
            from_self += peer == executor.rank
        plain &= is_plain(view, CPU)
        views.append(view)
        peers.append(peer)
        names.append(name)
    check_apart(views, names, count)
    check_own(executor, to_self, from_self, blocking)
    cdef Messages request = new_messages(executor)
    if views and not plain:
        request.staging = executor.staging_for(executor.message_driver, views, True)
    for index in range(len(views)):
        add_array(request, SEND if index < count else RECV, views[index], peers[index])
    request.result = [pair[0] for pair in pairs[count:]]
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
