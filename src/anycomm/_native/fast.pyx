"""The common calls, on contiguous host arrays with nothing else in flight, without Python.

Whatever is unusual, wrong arguments included, goes to the Communicator's own method. Both take
the same steps with the other ranks, so each rank chooses for itself.
"""

cimport cython
cimport numpy as cnp
from cpython.bytearray cimport PyByteArray_FromStringAndSize
from cpython.exc cimport PyErr_CheckSignals
from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.string cimport memcpy, memset
from posix.unistd cimport usleep

from anycomm._native.buffer cimport (
    BOOL, COMPLEX64, FLOAT16, UINT8, Buffer, Kind, Span, host_buffer, kind_of, read,
    read_ndarray,
)
from anycomm._native.recorder cimport (
    ALL_GATHER, ALL_GATHER_OBJECT, ALL_REDUCE, ALL_TO_ALL, BARRIER, BROADCAST, RECV, REDUCE_SCATTER,
    SEND, Board, Call, Recorder
)

import pickle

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
    SMALL_BYTES = 65536

# How long a wait sleeps before it looks at deadlines and failures.
cdef double SLICE = 0.05
# How long polls follow each other with no pause.
cdef double EAGER_SECONDS = 5e-6
cdef tuple REDUCTIONS = _REDUCTIONS
cdef dict REDUCTION_CODES = {name: code for code, name in enumerate(REDUCTIONS)}
cdef object SUM = REDUCTIONS[0]
cdef tuple NOTHING = ()
cdef object NO_STREAM = 0
cdef object dumps = pickle.dumps, loads = pickle.loads


include "slots.pxi"
include "line.pxi"
include "checks.pxi"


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

    def all_gather_object(self, obj, *, out=None, arrays=None, timeout=None):
        cdef Line line = self.line
        cdef Span nothing
        cdef bytes mine
        cdef Buffer slots
        if not (
            arrays is None and line.free(timeout)
            and (out is None or (type(out) is list and len(out) in (0, line.size)))
            and is_simple(obj, ROOM // 2) >= 0 and len(data := dumps(obj, 5)) <= ROOM
            and line.native(ALL_GATHER, UINT8, -1, SLOT * line.size)
        ):
            return super(Fast, self).all_gather_object(obj, out=out, arrays=arrays, timeout=timeout)
        mine = slot_of(data, len(data), 0)
        room = PyByteArray_FromStringAndSize(NULL, SLOT * line.size)
        slots = host_buffer(room, SLOT * line.size, UINT8, room)
        nothing.code = nothing.ndim = -1
        call = line.collective(
            ALL_GATHER_OBJECT, &nothing, -1, -1, host_buffer(mine, SLOT, UINT8, mine), slots, timeout
        )
        line.path = "generic"
        pickles = whole_pickles(slots.data, line.size)
        if pickles is None:
            items = self._gather_rest(call, data, slots, timeout)
        else:
            items = [loads(data) for data in pickles]
        if out is None:
            return items
        out[:] = items
        return out

    def send(self, x, dst, *, timeout=None):
        cdef Span a
        cdef int peer = Fast.peer(self, dst, timeout)
        if peer >= 0 and (owner := plain(x, &a, False)) is not None:
            return self.line.message(SEND, &a, owner, peer, timeout, True, None)
        return super(Fast, self).send(x, dst, timeout=timeout)

    def recv(self, out, src, *, timeout=None):
        cdef Span a
        cdef int peer = Fast.peer(self, src, timeout)
        if peer >= 0 and (owner := plain(out, &a, True)) is not None:
            written(out)
            return self.line.message(RECV, &a, owner, peer, timeout, True, out)
        return super(Fast, self).recv(out, src, timeout=timeout)

    def isend(self, x, dst, *, timeout=None):
        cdef Span a
        cdef int peer = Fast.peer(self, dst, timeout)
        if (
            peer >= 0 and self.line.can_start(SEND, peer)
            and (owner := plain(x, &a, False)) is not None
        ):
            return self.line.message(SEND, &a, owner, peer, timeout, False, None)
        return super(Fast, self).isend(x, dst, timeout=timeout)

    def irecv(self, out, src, *, timeout=None):
        cdef Span a
        cdef int peer = Fast.peer(self, src, timeout)
        if (
            peer >= 0 and self.line.can_start(RECV, peer)
            and (owner := plain(out, &a, True)) is not None
        ):
            written(out)
            return self.line.message(RECV, &a, owner, peer, timeout, False, out)
        return super(Fast, self).irecv(out, src, timeout=timeout)

    def exchange(self, sends=(), recvs=(), *, async_op=False, timeout=None):
        cdef Span a, b
        cdef int dst, src
        if async_op is False and one_pair(sends) and one_pair(recvs):
            (x, to), (out, origin) = sends[0], recvs[0]
            dst, src = Fast.peer(self, to, timeout), Fast.peer(self, origin, timeout)
            if (
                dst >= 0 and src >= 0 and self.line.can_start(SEND, dst)
                and (source := plain(x, &a, False)) is not None
                and (target := plain(out, &b, True)) is not None and apart(&a, &b)
            ):
                written(out)
                self.line.shift(&a, source, dst, &b, target, src, timeout)
                return [out]
        return super(Fast, self).exchange(sends, recvs, async_op=async_op, timeout=timeout)

    cdef int peer(self, rank, timeout) noexcept:
        """Another rank, with which a compiled call may be made now; else -1."""
        cdef int peer = rank_of(rank, self.line)
        return peer if peer != self.line.rank and self.line.free(timeout) else -1
