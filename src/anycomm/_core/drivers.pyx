"""Drivers call a backend in the way that it needs: polled, on worker threads, or on a stream.

Each method gives a handle, or None if its work is complete. `block` says that the peers are known
to be making the call, so that the library may block in it. The communicator's lock is held.
"""

cimport cython
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid
from libc.stdint cimport int64_t
from span cimport Span
from wire cimport WIRE_CAPSULE, Wire

from anycomm._core.buffer cimport (
    AVG, BOOL, COMPLEX64, COMPLEX128, FLOAT32, FLOAT64, MAX, MIN, SUM, UINT8, Buffer, as_dtype,
    buffer_of, span_of,
)
from anycomm._core.call_log cimport Call
from anycomm._core.operations cimport (
    BARRIER, BROADCAST, NATIVE_COUNT, OPERATIONS, Operation, largest_buffer,
)
from anycomm._core.progress cimport keep_moving
from anycomm._core.staging cimport HOST_MEMORY, Memory
from anycomm._core.steps cimport steps_of
from anycomm._core.streams cimport Streams

from anycomm._device import CPU
from anycomm._dtypes import ALL_REDUCTIONS, DTYPES as _DTYPES

cdef enum:
    BLOCKING_RECEIVE_BYTES = 65536  # a longer wait should be in anycomm's loop, with its deadline
    WINDOW = 16  # the peers that a rank exchanges with at once

cdef tuple DTYPES = _DTYPES, REDUCTIONS = ALL_REDUCTIONS
PEERS_AT_ONCE = WINDOW


cdef class Driver:
    """For a backend whose methods give handles to poll, such as `shm` and `mpi`.

    `algorithms` has `generic` and `average`, which give the steps of what the backend lacks.
    """

    def __init__(self, backend, algorithms):
        self.backend, self.algorithms = backend, algorithms
        self.rank, self.size, self.polled = backend.rank, backend.size, True
        self.addresses_host = backend.addresses(CPU)
        self.takes_batches, self.round_bytes = True, QUICK_ROUND_BYTES
        self.addresses_device = backend.device != CPU and backend.addresses(backend.device)
        self.backend_post, self.backend_receive = backend.post, backend.receive
        self.methods = [getattr(backend, name) for name in list(OPERATIONS)[:NATIVE_COUNT]]
        if PyCapsule_IsValid(getattr(backend, "_wire", None), WIRE_CAPSULE):
            self.wire = <Wire *>PyCapsule_GetPointer(backend._wire, WIRE_CAPSULE)
            keep_moving(self.wire, True)

    def end(self, bint orderly):
        """Close or abort the backend, once, and let go of it."""
        backend = self.backend
        self.let_go()
        if backend is not None:
            answer = backend.close() if orderly else backend.abort()
            self.gave_up_buffers = orderly or answer is True

    cdef int let_go(self) except -1:
        self.backend = self.backend_post = self.backend_receive = self.methods = None
        cdef Wire *wire = self.wire
        self.wire = NULL
        return 0 if wire == NULL else keep_moving(wire, False)

    def wake(self):
        """Have the threads that sleep on its handles look at a fault now, if it can."""

    def abandon(self):
        """End the backend after a close that left work in flight, though nothing has failed."""
        self.end(getattr(self.backend, "_closes_with_work_in_flight", False))

    cdef int route(
        self, Route *route, Operation op, int code, int reduction, int64_t nbytes
    ) except -1:
        """It depends only on values that are equal on all ranks, so all choose alike."""
        cdef KnownRoute *latest = &self.routes[op.index]
        if (
            latest.known and latest.nbytes == nbytes and latest.code == code
            and latest.reduction == reduction
        ):
            route[0] = latest.route
            return 0
        route.code, route.reduction = code, reduction
        if reduction < 0 or reduction > AVG:  # moved, or reduced bit by bit
            route.code = UINT8
        elif code == BOOL:
            route.code, route.reduction = UINT8, MAX if reduction in (SUM, MAX) else MIN
        elif code in (COMPLEX64, COMPLEX128):
            route.code = FLOAT32 if code == COMPLEX64 else FLOAT64
        if not nbytes and (op is not BARRIER or self.size == 1):
            route.way = NOTHING
        else:
            route.way = COPY if self.size == 1 else <Way>self.way_of(op, route, nbytes)
        latest[0] = KnownRoute(route[0], nbytes, code, reduction, True)
        return 0

    cdef int way_of(self, Operation op, Route *route, int64_t nbytes) except -1:
        """The Way of a collective that moves data between ranks."""
        name = REDUCTIONS[route.reduction] if route.reduction >= 0 else None
        backend = self.backend
        if backend is None:  # it has been aborted meanwhile, and so nothing will run
            return NOTHING
        if self.two_level is not None and self.two_level.takes(op.name, nbytes):
            return TWO_LEVEL
        if backend.supports(op.name, DTYPES[route.code], name, nbytes):
            return NATIVE
        if (
            route.reduction == AVG and route.code in (FLOAT32, FLOAT64)
            and backend.supports(op.name, DTYPES[route.code], "sum", nbytes)
        ):
            return SUM_AND_DIVIDE
        return GENERIC

    cdef object collective(
        self, Operation op, Arguments *given, object x_holder, object out_holder, Memory memory,
        Call call,
    ):
        """Start a collective. The holders keep the spans alive, and a missing span's is None.

        `call` is None for a step of a call that has already been checked.
        """
        cdef Route *route = &given.route
        cdef int root = given.root
        cdef bint block = given.block
        if route.way == NOTHING:
            return None
        x = buffer_of(&given.x, x_holder, route.code)
        out = x if out_holder is x_holder else buffer_of(&given.out, out_holder, route.code)
        if route.way == COPY:
            if out is not None:
                memory.copy(out, x)
            return None
        reduction = REDUCTIONS[route.reduction] if op.reducing else None
        stream, blocking = memory.stream, <object>block
        if op is BARRIER:
            arguments = stream, blocking
        elif op is BROADCAST:
            arguments = out if x is None else x, root, stream, blocking
        elif op.reducing and op.rooted:
            arguments = x, out, reduction, root, stream, blocking
        elif op.reducing:
            arguments = x, out, reduction, stream, blocking
        elif op.rooted:
            arguments = x, out, root, stream, blocking
        else:
            arguments = x, out, stream, blocking
        if route.way == NATIVE:
            return self.call(self.methods[op.index], arguments, block)
        if route.way == TWO_LEVEL:  # its steps overlap, so none may block
            algorithm, block = self.two_level.run, False
        else:
            algorithm = self.algorithms.generic if route.way == GENERIC else self.algorithms.average
        return steps_of(algorithm(new_context(self, memory, block), op.name, *arguments[:-2]))

    cdef object call(self, object method, tuple arguments, bint block):
        return method(*arguments)

    cdef object post(self, object sends, object recvs, object stream, bint block):
        return self.backend_post(sends, recvs, stream)

    cdef object swap(self, tuple sends, tuple recvs):
        """`post` for at most one of each, in host memory, with nothing else in flight."""
        return self.post(sends, recvs, 0, False)

    cdef object expect(self, Span *span, object holder, int peer):
        """Start a receive before its sender has come, if that helps. `message` gets the result."""
        return None

    cdef object message(
        self, Call call, Span *span, object holder, object expected, Memory memory, bint block
    ):
        """Start one of the program's own messages."""
        if not span.nbytes:
            return None
        cdef Buffer data = buffer_of(span, holder, UINT8)
        stream = memory.stream
        if call.op.sending:
            return self.post(((data, call.peer),), (), stream, block)
        if (
            block and self.backend_receive is not None and data.nbytes <= BLOCKING_RECEIVE_BYTES
            and memory is HOST_MEMORY
        ):
            self.backend_receive(data, call.peer)
            return None
        return self.post((), ((data, call.peer),), stream, block)


cdef class WorkerDriver(Driver):
    """For a backend that can only block, such as Gloo.

    A call runs on this thread if it may block, and otherwise on a worker thread: one for
    collectives, and one for each peer and direction. Without `on_caller`, all do.
    """

    cdef object workers
    cdef bint on_caller

    def __init__(self, backend, algorithms, workers, bint on_caller):
        super().__init__(backend, algorithms)
        self.on_caller = on_caller
        self.workers, self.polled, self.abort_wakes_callers = workers, False, True
        self.round_bytes = SLOW_ROUND_BYTES

    def end(self, bint orderly):
        try:
            super().end(orderly)
        finally:
            self.workers.stop(0.25)

    cdef object call(self, object method, tuple arguments, bint block):
        if block and self.on_caller:
            return method(*arguments)
        return self.workers.start([("collective", method, arguments)])

    cdef object post(self, object sends, object recvs, object stream, bint block):
        post = self.backend_post
        if block and self.on_caller and len(sends) + len(recvs) == 1:
            return post(sends, recvs, stream)
        return self.workers.start(
            [(("from", recv[1]), post, ((), (recv,), stream)) for recv in recvs]
            + [(("to", send[1]), post, ((send,), (), stream)) for send in sends]
        )

    cdef object swap(self, tuple sends, tuple recvs):
        expected = self.backend.expect(*recvs[0]) if sends and recvs else None
        if expected is None:
            return self.post(sends, recvs, 0, False)
        return self.workers.start(
            [("collective", send_and_wait, (self.backend_post, sends, expected))]
        )

    cdef object expect(self, Span *span, object holder, int peer):
        return self.backend.expect(buffer_of(span, holder, UINT8), peer)

    cdef object message(
        self, Call call, Span *span, object holder, object expected, Memory memory, bint block
    ):
        block &= self.on_caller
        if expected is None:
            return Driver.message(self, call, span, holder, None, memory, block)
        if not block:
            return self.workers.start([(("from", call.peer), expected, ())])
        expected()


def send_and_wait(post, sends, expected):
    post(sends, (), 0)
    expected()


cdef class StreamDriver(Driver):
    """For a backend that only enqueues, such as NCCL.

    Later work on the stream needn't wait on the host, so the marker takes the backend's handles.
    """

    def __init__(self, backend, algorithms, Streams streams):
        super().__init__(backend, algorithms)
        self.stream_ordered, self.streams, self.backend_receive = True, streams, None
        self.round_bytes = SLOW_ROUND_BYTES

    cdef object call(self, object method, tuple arguments, bint block):
        handle = method(*arguments)
        if handle is None or self.streams is None:
            return handle
        return self.streams.marker.track(handle)

    cdef object post(self, object sends, object recvs, object stream, bint block):
        return self.call(self.backend_post, (sends, recvs, stream), block)


cdef Context new_context(Driver driver, Memory memory, bint block):
    cdef Context context = Context.__new__(Context)
    context.driver, context.memory, context.block = driver, memory, block
    context.rank, context.size = driver.rank, driver.size
    return context


@cython.final
cdef class Context:
    """What the steps of one collective may do on its channel. They yield what these give."""

    @staticmethod
    def of(Driver driver not None, Memory memory not None):
        return new_context(driver, memory, False)

    def among(self, list ranks):
        """The context of some of the ranks, this one included. It is only for messages."""
        cdef Context some = new_context(self.driver, self.memory, False)
        some.ranks, some.rank, some.size = ranks, ranks.index(self.rank), len(ranks)
        return some

    def transfer(self, sends, recvs):
        """One round of messages. Peers are taken modulo the size, and empty buffers left out."""
        if self.memory is HOST_MEMORY or self.driver.stream_ordered:
            return self.post(sends, recvs)
        return steps_of(self.transfer_when_settled(sends, recvs))

    def transfer_when_settled(self, sends, recvs):
        """A library that knows no streams must not be given device memory that is still in use."""
        yield from self.memory.settle()
        yield self.post(sends, recvs)

    cdef object post(self, object sends, object recvs):
        sends, recvs = as_transfers(self, sends), as_transfers(self, recvs)
        if sends or recvs:
            return self.driver.post(sends, recvs, self.memory.stream, self.block)

    def pairwise(self, dict sends, dict recvs):
        """Steps that move each peer's buffers, in an order in which none is everyone's first."""
        cdef int rank = self.rank, size = self.size, first, shift
        for first in range(1, size, WINDOW):
            outgoing, incoming = [], []
            for shift in range(first, min(first + WINDOW, size)):
                to, origin = (rank + shift) % size, (rank + size - shift) % size
                outgoing += [(data, to) for data in sends.get(to, ())]
                incoming += [(data, origin) for data in recvs.get(origin, ())]
            yield self.transfer(outgoing, incoming)

    def collective(self, name, Buffer x, Buffer out, reduction=None, int root=-1):
        """A fixed-shape collective, by the route that a call of its own would take."""
        cdef Operation op = OPERATIONS[name]
        cdef Buffer given = out if x is None else x
        cdef Arguments arguments
        arguments.x, arguments.out, arguments.root = span_of(x), span_of(out), root
        arguments.block = self.block
        self.driver.route(
            &arguments.route, op, UINT8 if given is None else given.code,
            -1 if reduction is None else REDUCTIONS.index(reduction),
            largest_buffer(op, arguments.x.nbytes, arguments.out.nbytes, self.size),
        )
        return self.driver.collective(op, &arguments, x, out, self.memory, None)


cdef list as_transfers(Context context, object pairs):
    cdef Buffer data
    ranks = range(context.size) if context.ranks is None else context.ranks
    return [
        (as_dtype(data, UINT8), ranks[peer % context.size]) for data, peer in pairs if data.nbytes
    ]
