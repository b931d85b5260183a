# A call's steps with the other ranks: record it, meet them, call the backend, wait.

cpdef void pause(double waited, int64_t nbytes) noexcept:
    """Between two polls. Polling is what moves the data in some libraries, so size buys time."""
    with nogil:
        if waited < 300e-6 + 1e-9 * nbytes:
            sched_yield()
        else:
            usleep(<unsigned>(1e6 * min(waited / 16, 2e-3)))


cdef struct Route:
    int64_t nbytes
    int code, reduction
    bint known, native


cdef class Line(Recorder):
    """The state of a communicator that the common calls need. Group has the rest."""

    cdef public Board board
    cdef public object fault, path
    cdef public Call current       # the blocking call that is running
    cdef public object limit       # its `timeout` argument
    cdef public double started     # when it was first seen waiting; 0 until then
    cdef public bint inside        # it is in the library, where nothing can interrupt it
    cdef public bint exposed       # the library has been given its buffers
    cdef public int pending        # unfinished tasks
    cdef public bint quick, rendezvous
    cdef object post, receive, expect, supports
    cdef list natives
    cdef Route[ROUTES] routes

    def connect(self, messages, collectives):
        """Open the common calls onto these backends, or close them with None."""
        self.quick = messages is not None
        self.post = messages.post if self.quick else None
        self.receive = messages.receive if self.quick and self.board is not None else None
        self.expect = messages.expect if self.quick and self.rendezvous else None
        self.supports = collectives.supports if self.quick else None
        self.natives = [getattr(collectives, op) for op in OPS[:ROUTES]] if self.quick else None

    cdef inline bint free(self, timeout) noexcept:
        return (
            self.quick and not self.pending and self.current is None and self.fault is None
            and (timeout is None or (type(timeout) in (float, int) and timeout > 0))
        )

    cdef inline bint native(self, int op, int code, int reduction, int64_t nbytes) except -1:
        cdef Route *route = &self.routes[op]
        if not (
            route.known and route.nbytes == nbytes and route.code == code
            and route.reduction == reduction
        ):
            route.native = self.supports(
                OPS[op], DTYPES[code], REDUCTIONS[reduction] if reduction >= 0 else None, nbytes
            )
            route.known, route.nbytes, route.code, route.reduction = True, nbytes, code, reduction
        return route.native

    cpdef int enter(self, Call call, timeout) except -1:
        self.current, self.limit, self.started, self.exposed = call, timeout, 0, False
        if self.unchecked is not None and len(self.unchecked) >= FLUSH_CALLS:
            self.flush()
        return 0

    cdef inline int stalled(self) except -1:
        PyErr_CheckSignals()
        self.check()
        return 0

    cdef inline bint meet(self, Call call) except -1:
        """Wait for the others at a collective; true if they all block in it."""
        if self.board is None:
            return False
        self.board.arrive(call, True)
        while not self.board.wait(SLICE):
            self.stalled()
        if not self.board.c.agreed:
            self.differs(call)
        return self.board.c.blocking

    cpdef int finish(self, handle, int64_t nbytes) except -1:
        """Wait for a handle within the current call."""
        self.inside = False
        if handle is None:
            return 0
        wait = getattr(handle, "wait", None)
        if wait is not None:
            while not wait(SLICE):
                self.stalled()
            return 0
        done = handle.done
        cdef double start = clock_now(), checked = start, now
        while not done():
            now = clock_now()
            if now - start > EAGER_SECONDS:
                pause(now - start, nbytes)
            if now - checked > SLICE:
                checked = now
                self.stalled()
        return 0

    cdef Call collective(
        self, int op, Span *shown, int reduction, int root, Buffer x, Buffer out, timeout
    ):
        cdef Call call = self.record(op, shown.code, shown.ndim, shown.shape, reduction, root, -1)
        try:
            Line.enter(self, call, timeout)
            block = self.meet(call)
            method = self.natives[ALL_GATHER if op == ALL_GATHER_OBJECT else op]
            if not block and self.rendezvous:
                method = self.on_worker(method)
            self.inside = self.exposed = True
            if reduction >= 0:
                handle = method(x, out, REDUCTIONS[reduction], NO_STREAM, block)
            elif root >= 0:
                handle = method(x, root, NO_STREAM, block)
            else:
                handle = method(x, out, NO_STREAM, block)
            Line.finish(self, handle, x.nbytes * self.size)
        except BaseException as error:
            self.failed(error, (x, out))
        self.current, self.path = None, "native"
        return call

    cdef inline Call note_message(self, int op, Span *span, int peer):
        return self.record(op, span.code, span.ndim, span.shape, -1, -1, peer)

    cdef inline object start_send(self, Call call, tuple batch):
        cdef Board board = self.board
        while board is not None and not board.wait_room(call.peer, SLICE):
            self.stalled()
        if board is not None:
            # Ringing waits for the offer to be seen, so it comes after posting if it can.
            board.offer(call, self.rendezvous)
            while self.rendezvous and not board.wait_accepted(call.peer, SLICE):
                self.stalled()
        self.inside = self.exposed = True
        handle = self.post(batch, NOTHING, NO_STREAM)
        self.inside = False
        if board is not None:
            board.ring(call.peer)
        return handle

    cdef inline object start_receive(self, Call call, tuple batch, bint block=False):
        complete = None
        if self.expect is not None:  # the sender holds its message back until it is accepted
            self.exposed = True
            complete = self.expect(*<tuple>batch[0])
        if self.board is not None:
            while not self.board.wait_offered(call.peer, SLICE):
                self.stalled()
            if not self.board.accept(call):
                self.differs(call)
        self.inside = self.exposed = True
        if complete is not None:
            complete()
            handle = None
        elif block and self.receive is not None:
            self.receive(*<tuple>batch[0])
            handle = None
        else:
            handle = self.post(NOTHING, batch, NO_STREAM)
        self.inside = False
        return handle

    cdef inline bint can_start(self, int op, int peer) noexcept:
        """Whether a message can be posted with no wait."""
        if self.board is None or self.rendezvous:
            return not self.rendezvous
        return self.board.wait_room(peer, 0) if op == SEND else self.board.wait_offered(peer, 0)

    cdef object message(self, int op, Span *span, owner, int peer, timeout, bint wait, result):
        """Gives `result` or, without `wait`, the Work that will."""
        cdef Call call = self.note_message(op, span, peer)
        batch = ((as_bytes(span, owner), peer),)
        try:
            Line.enter(self, call, timeout)
            if op == SEND:
                handle = self.start_send(call, batch)
            else:
                handle = self.start_receive(call, batch, wait and span.nbytes <= SMALL_BYTES)
            if wait:
                Line.finish(self, handle, span.nbytes)
        except BaseException as error:
            self.failed(error, batch)
        self.current, self.path = None, "native"
        return result if wait else self.work(call, handle, result, timeout, span.nbytes, batch)

    cdef int shift(
        self, Span *x, source, int dst, Span *out, target, int src, timeout
    ) except -1:
        """One send, which can start at once, and one receive."""
        cdef Call send = self.note_message(SEND, x, dst), recv = self.note_message(RECV, out, src)
        cdef bint started = False
        cdef double start = 0, checked = 0, now
        sends, recvs = ((as_bytes(x, source), dst),), ((as_bytes(out, target), src),)
        receiving = None
        try:
            Line.enter(self, recv, timeout)
            sending = self.start_send(send, sends)
            while sending is not None:  # each may need polling for the other to finish
                if not started and self.can_start(RECV, src):
                    receiving, started = self.start_receive(recv, recvs), True
                if receiving is not None and receiving.done():
                    receiving = None
                if started and receiving is None:
                    self.current = send
                    Line.finish(self, sending, x.nbytes)
                    break
                if sending.done():
                    break
                now = clock_now()
                if not start:
                    start = checked = now
                if now - start > EAGER_SECONDS:
                    pause(now - start, x.nbytes + out.nbytes)
                if now - checked > SLICE:
                    checked = now
                    self.stalled()
            Line.finish(self, receiving if started else self.start_receive(recv, recvs), out.nbytes)
        except BaseException as error:
            self.failed(error, (sends, recvs))
        self.current, self.path = None, "native"
        return 0
