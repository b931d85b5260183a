"""The common calls, on contiguous host arrays with nothing else in flight, without Python.

Whatever is unusual, wrong arguments included, goes to the Communicator's own method. Both take
the same steps with the other ranks, so each rank chooses for itself.
"""

cimport cython
cimport numpy as cnp
from cpython.exc cimport PyErr_CheckSignals
from libc.stdint cimport int64_t
from posix.unistd cimport usleep

from anycomm._native.buffer cimport (
    BOOL, COMPLEX64, FLOAT16, UINT8, Buffer, Kind, Span, host_buffer, kind_of, read
)
from anycomm._native.recorder cimport (
    ALL_GATHER, ALL_REDUCE, ALL_TO_ALL, BARRIER, BROADCAST, RECV, REDUCE_SCATTER, SEND,
    Board, Call, Recorder
)

from anycomm._dtypes import DTYPES, REDUCTIONS as _REDUCTIONS
from anycomm._native.recorder import OPS

cnp.import_array()

cdef extern from "bell.h" nogil:
    double clock_now()
    int sched_yield()

cdef enum:
    DL_CPU = 1
    AVG = 4
    ROUTES = 6
    FLUSH_CALLS = 4096

# How long a wait sleeps before it looks at deadlines and failures.
cdef double SLICE = 0.05
cdef tuple REDUCTIONS = _REDUCTIONS
cdef dict REDUCTION_CODES = {name: code for code, name in enumerate(REDUCTIONS)}
cdef tuple NOTHING = ()
cdef object NO_STREAM = 0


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
    cdef object post, supports
    cdef list natives
    cdef Route[ROUTES] routes

    def connect(self, messages, collectives):
        """Open the common calls onto these backends, or close them with None."""
        self.quick = messages is not None
        self.post = messages.post if self.quick else None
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
            if now - start > 5e-6:
                pause(now - start, nbytes)
            if now - checked > SLICE:
                checked = now
                self.stalled()
        return 0

    cdef int collective(
        self, int op, Span *shown, int reduction, int root, Buffer x, Buffer out, timeout
    ) except -1:
        cdef Call call = self.record(op, shown.code, shown.ndim, shown.shape, reduction, root, -1)
        try:
            Line.enter(self, call, timeout)
            block = self.meet(call)
            method = self.natives[op]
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
        return 0

    cdef int message(self, int op, Span *span, owner, int peer, timeout) except -1:
        cdef Call call = self.record(op, span.code, span.ndim, span.shape, -1, -1, peer)
        cdef Board board = self.board
        batch = ((host_buffer(span.data, span.nbytes, UINT8, owner), peer),)
        try:
            Line.enter(self, call, timeout)
            if op == RECV:
                if board is not None:
                    while not board.wait_offered(peer, SLICE):
                        self.stalled()
                    if not board.accept(call):
                        self.differs(call)
                self.inside = self.exposed = True
                handle = self.post(NOTHING, batch, NO_STREAM)
            else:
                while board is not None and not board.wait_room(peer, SLICE):
                    self.stalled()
                if self.rendezvous:
                    board.offer(call)
                    while not board.wait_accepted(peer, SLICE):
                        self.stalled()
                self.inside = self.exposed = True
                handle = self.post(batch, NOTHING, NO_STREAM)
                if board is not None and not self.rendezvous:
                    board.offer(call)  # after the data, so that the receiver finds both
            Line.finish(self, handle, span.nbytes)
        except BaseException as error:
            self.failed(error, batch)
        self.current, self.path = None, "native"
        return 0


cdef inline object plain(object array, Span *span, bint writing):
    """What owns the memory of a contiguous, non-empty host array; None for anything else."""
    try:
        owner = read(array, kind_of(array), span)
    except Exception:
        return None
    if owner is None or not span.contiguous or span.device_type != DL_CPU or not span.nbytes:
        return None
    return None if writing and span.readonly else owner


cdef inline int written(object array) except -1:
    cdef Kind kind
    if not cnp.PyArray_CheckExact(array):
        kind = kind_of(array)
        if kind.written is not None:
            kind.written(array)
    return 0


cdef inline bint same_dims(int64_t *a, int64_t *b, int count) noexcept:
    for axis in range(count):
        if a[axis] != b[axis]:
            return False
    return True


cdef inline bint alike(Span *a, Span *b) noexcept:
    return a.code == b.code and a.ndim == b.ndim and same_dims(a.shape, b.shape, a.ndim)


cdef inline bint stacks(Span *rows, Span *row, int size) noexcept:
    return (
        rows.code == row.code and rows.ndim == row.ndim + 1 and rows.shape[0] == size
        and same_dims(rows.shape + 1, row.shape, row.ndim)
    )


cdef inline bint concatenates(Span *rows, Span *row, int size) noexcept:
    return (
        rows.code == row.code and rows.ndim == row.ndim and row.ndim > 0
        and rows.shape[0] == size * row.shape[0]
        and same_dims(rows.shape + 1, row.shape + 1, row.ndim - 1)
    )


cdef inline bint apart(Span *a, Span *b) noexcept:
    return a.data + a.nbytes <= b.data or b.data + b.nbytes <= a.data


cdef inline bint apart_or_row(Span *rows, Span *row, int rank) noexcept:
    return apart(rows, row) or row.data == rows.data + rank * row.nbytes


cdef inline Buffer as_bytes(Span *span, owner):
    return host_buffer(span.data, span.nbytes, UINT8, owner)


cdef inline Buffer as_typed(Span *span, owner):
    return host_buffer(span.data, span.nbytes, span.code, owner)


cdef inline int reduction_of(op, int code) except -2:
    """The reduction's code, if a backend can be given it as it is; else -1."""
    found = REDUCTION_CODES.get(op) if type(op) is str else None
    if found is None or code == BOOL or code >= COMPLEX64:
        return -1
    return -1 if <int>found == AVG and code < FLOAT16 else <int>found


cdef inline int rank_of(rank, Line line) noexcept:
    return <int>rank if type(rank) is int and 0 <= rank < line.size else -1


cdef object stack_like(cnp.ndarray x, int size):
    cdef cnp.npy_intp[33] dims
    cdef int ndim = cnp.PyArray_NDIM(x)
    if ndim > 32 or cnp.PyArray_TYPE(x) > cnp.NPY_CDOUBLE:
        return None
    dims[0] = size
    for axis in range(ndim):
        dims[axis + 1] = cnp.PyArray_DIM(x, axis)
    return cnp.PyArray_EMPTY(ndim + 1, dims, cnp.PyArray_TYPE(x), 0)


cdef class Fast:
    """Goes before Communicator among the bases of a class."""

    cdef Line line

    def __init__(self, Line group not None):
        self.line = group
        super(Fast, self).__init__(group)

    def barrier(self, *, async_op=False, timeout=None):
        cdef Line line = self.line
        cdef Call call
        if async_op is not False or line.board is None or not line.free(timeout):
            return super(Fast, self).barrier(async_op=async_op, timeout=timeout)
        call = line.record(BARRIER, -1, -1, NULL, -1, -1, -1)
        try:
            Line.enter(line, call, timeout)
            line.meet(call)
        except BaseException as error:
            line.failed(error, None)
        line.current, line.path = None, "generic"

    def all_gather(self, x, *, out=None, async_op=False, timeout=None):
        cdef Line line = self.line
        cdef Span a, b
        if async_op is False and line.free(timeout):
            source = plain(x, &a, False)
            rows = out
            if rows is None and source is not None and cnp.PyArray_CheckExact(x):
                rows = stack_like(x, line.size)
            if (
                source is not None and rows is not None
                and (target := plain(rows, &b, True)) is not None
                and (stacks(&b, &a, line.size) or concatenates(&b, &a, line.size))
                and apart_or_row(&b, &a, line.rank)
                and line.native(ALL_GATHER, UINT8, -1, b.nbytes)
            ):
                written(rows)
                line.collective(
                    ALL_GATHER, &a, -1, -1, as_bytes(&a, source), as_bytes(&b, target), timeout
                )
                return rows
        return super(Fast, self).all_gather(x, out=out, async_op=async_op, timeout=timeout)

    def all_to_all(self, x, *, out=None, async_op=False, timeout=None):
        cdef Line line = self.line
        cdef Span a, b
        if (
            async_op is False and out is not None and line.free(timeout)
            and (source := plain(x, &a, False)) is not None
            and (target := plain(out, &b, True)) is not None
            and alike(&a, &b) and a.ndim and a.shape[0] == line.size and apart(&a, &b)
            and line.native(ALL_TO_ALL, UINT8, -1, a.nbytes)
        ):
            written(out)
            line.collective(
                ALL_TO_ALL, &a, -1, -1, as_bytes(&a, source), as_bytes(&b, target), timeout
            )
            return out
        return super(Fast, self).all_to_all(x, out=out, async_op=async_op, timeout=timeout)

    def broadcast(self, x, root=0, *, async_op=False, timeout=None):
        cdef Line line = self.line
        cdef Span a
        cdef int origin = rank_of(root, line)
        if (
            async_op is False and origin >= 0 and line.free(timeout)
            and (owner := plain(x, &a, origin != line.rank)) is not None
            and line.native(BROADCAST, UINT8, -1, a.nbytes)
        ):
            if origin != line.rank:
                written(x)
            line.collective(BROADCAST, &a, -1, origin, as_bytes(&a, owner), None, timeout)
            return x
        return super(Fast, self).broadcast(x, root, async_op=async_op, timeout=timeout)

    def all_reduce(self, x, op="sum", *, out=None, async_op=False, timeout=None):
        cdef Line line = self.line
        cdef Span a, b
        cdef int reduction = -1
        cdef Buffer data
        if (
            async_op is False and line.free(timeout)
            and (source := plain(x, &a, out is None)) is not None
            and (reduction := reduction_of(op, a.code)) >= 0
            and line.native(ALL_REDUCE, a.code, reduction, a.nbytes)
        ):
            data = as_typed(&a, source)
            if out is None:
                written(x)
                line.collective(ALL_REDUCE, &a, reduction, -1, data, data, timeout)
                return x
            target = plain(out, &b, True)
            if target is not None and alike(&a, &b) and apart_or_row(&a, &b, 0):
                written(out)
                line.collective(ALL_REDUCE, &a, reduction, -1, data, as_typed(&b, target), timeout)
                return out
        return super(Fast, self).all_reduce(x, op, out=out, async_op=async_op, timeout=timeout)

    def reduce_scatter(self, x, op="sum", *, out=None, async_op=False, timeout=None):
        cdef Line line = self.line
        cdef Span a, b
        cdef int reduction = -1
        if (
            async_op is False and out is not None and line.free(timeout)
            and (source := plain(x, &a, False)) is not None
            and (target := plain(out, &b, True)) is not None
            and stacks(&a, &b, line.size) and apart_or_row(&a, &b, line.rank)
            and (reduction := reduction_of(op, a.code)) >= 0
            and line.native(REDUCE_SCATTER, a.code, reduction, a.nbytes)
        ):
            written(out)
            line.collective(
                REDUCE_SCATTER, &a, reduction, -1, as_typed(&a, source), as_typed(&b, target),
                timeout,
            )
            return out
        return super(Fast, self).reduce_scatter(x, op, out=out, async_op=async_op, timeout=timeout)

    def send(self, x, dst, *, timeout=None):
        cdef Line line = self.line
        cdef Span a
        cdef int peer = rank_of(dst, line)
        if (
            peer >= 0 and peer != line.rank and line.free(timeout)
            and (owner := plain(x, &a, False)) is not None
        ):
            line.message(SEND, &a, owner, peer, timeout)
            return None
        return super(Fast, self).send(x, dst, timeout=timeout)

    def recv(self, out, src, *, timeout=None):
        cdef Line line = self.line
        cdef Span a
        cdef int peer = rank_of(src, line)
        if (
            peer >= 0 and peer != line.rank and line.free(timeout)
            and (owner := plain(out, &a, True)) is not None
        ):
            written(out)
            line.message(RECV, &a, owner, peer, timeout)
            return out
        return super(Fast, self).recv(out, src, timeout=timeout)
