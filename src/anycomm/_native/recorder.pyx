"""Numbers and remembers calls, and compares them with other ranks' in shared memory."""

cimport cython
from cpython.ref cimport PyObject
from libc.stdint cimport int64_t, uint64_t
from libc.stdlib cimport calloc, free

import os
import sys

from anycomm._dtypes import DTYPES, REDUCTIONS

cdef extern from "Python.h":
    ctypedef struct PyFrameObject:
        pass
    ctypedef struct PyCodeObject:
        pass
    PyFrameObject *PyEval_GetFrame()
    int PyFrame_GetLasti(PyFrameObject *)
    int PyCode_Addr2Line(PyCodeObject *, int)
    object frame_code "(PyObject *)PyFrame_GetCode"(PyFrameObject *)

cdef extern from "board.h" nogil:
    ctypedef int (*Poll)(void *) noexcept nogil
    int bell_spin(Poll, void *)
    int bell_wait(Bell *, Poll, void *, double)
    size_t board_nbytes(size_t)
    void board_attach(CBoard *, char *)
    void board_arrive(CBoard *, uint64_t, uint64_t, int)
    int board_met(void *)
    int board_accepted(void *)
    int board_offered(void *)
    uint64_t board_room(CBoard *, int)
    void board_offer(CBoard *, int, uint64_t)
    void board_ring(CBoard *, int)
    int board_accept(CBoard *, int, uint64_t)
    Bell *board_own_bell(CBoard *)

OPS = (
    "barrier", "all_gather", "all_to_all", "broadcast", "all_reduce", "reduce_scatter", "gather",
    "scatter", "reduce", "send", "recv", "send_object", "recv_object", "all_gather_object",
    "all_gather_v", "all_to_all_v", "broadcast_object", "gather_object", "scatter_object",
    "split", "init", "close", "synchronize",
)
cdef dict OP_CODES = {name: code for code, name in enumerate(OPS)}
cdef dict DTYPE_CODES = {None: -1, **{name: code for code, name in enumerate(DTYPES)}}
cdef dict REDUCTION_CODES = {None: -1, **{name: code for code, name in enumerate(REDUCTIONS)}}

cdef enum:
    HISTORY = 1024

cdef list history = [None] * HISTORY
cdef uint64_t recorded = 0

# A call's site is the innermost frame outside these modules.
cdef tuple WRAPPERS = ("anycomm._", "anycomm.pipeline", "anycomm_", "torch.distributed.", "contextlib")
cdef dict is_wrapper = {}
cdef object last_site = None


@cython.final
@cython.no_gc
@cython.freelist(8)
cdef class Call:
    """One collective, numbered in its communicator, or one message, numbered in its pair."""

    @property
    def name(self):
        return OPS[self.op]

    @property
    def sending(self):
        return self.op in (SEND, SEND_OBJECT)

    def describe(self, members):
        """As text, with peers and roots given as `members` has them."""
        arguments = []
        if self.code >= 0:
            shape = self.long_shape or [self.dims[axis] for axis in range(max(self.ndim, 0))]
            dims = "..." if self.ndim < 0 else ", ".join(map(str, shape))
            arguments.append(f"{DTYPES[self.code]}[{dims}]")
        if self.reduction >= 0:
            arguments.append(f"op={REDUCTIONS[self.reduction]}")
        if self.root >= 0:
            arguments.append(f"root={members[self.root]}")
        if self.peer >= 0:
            arguments.append(f"{'dst' if self.sending else 'src'}={members[self.peer]}")
        text = f"{self.name}({', '.join(arguments)})"
        if self.site is None:
            return text
        line = PyCode_Addr2Line(<PyCodeObject *>self.site, self.instruction)
        return f"{text} at {os.path.basename(self.site.co_filename)}:{line}"

    def refuse(self, str reason):
        """All refused collectives have one signature, so they match each other and nothing else."""
        self.refusal = reason
        self.signature = 0


cdef inline uint64_t mix(uint64_t state, uint64_t value) noexcept:
    state = (state ^ value) * 0x9E3779B97F4A7C15ULL
    return state ^ (state >> 29)


cdef inline int locate(Call call) except -1:
    global last_site
    cdef PyFrameObject *frame = PyEval_GetFrame()
    if frame == NULL:
        return 0
    code = frame_code(frame)
    if code is not last_site:
        outer = <object>frame
        while True:
            wrapper = is_wrapper.get(code.co_filename)
            if wrapper is None:
                wrapper = str(outer.f_globals.get("__name__")).startswith(WRAPPERS)
                is_wrapper[code.co_filename] = wrapper
            if not wrapper:
                last_site = code
                break
            outer = outer.f_back
            if outer is None:
                return 0
            code = frame_code(<PyFrameObject *>outer)
        frame = <PyFrameObject *>outer
    call.site, call.instruction = code, PyFrame_GetLasti(frame)
    return 0


cdef inline void remember(Call call) noexcept:
    global recorded
    history[recorded % HISTORY] = call
    recorded += 1


cdef class Recorder:
    """One communicator's calls. Those that no meeting will check are added to `unchecked`."""

    def __init__(self, uint64_t id, int rank, int size):
        self.id, self.rank, self.size = id, rank, size
        self.messages = <uint64_t *>calloc(2 * size, sizeof(uint64_t))
        if self.messages == NULL:
            raise MemoryError

    def __dealloc__(self):
        free(self.messages)

    cdef Call record(
        self, int op, int code, int ndim, int64_t *shape, int reduction, int root, int peer
    ):
        cdef Call call = Call.__new__(Call)
        cdef int axis
        cdef bint receiving = op in (RECV, RECV_OBJECT)
        call.op, call.code, call.ndim, call.reduction = op, code, ndim, reduction
        call.root, call.peer, call.group = root, peer, self.id
        cdef uint64_t signature = mix(
            1,
            <uint64_t>(op - receiving) | (code + 1) << 8 | (reduction + 1) << 16 | (ndim + 1) << 24
            | <uint64_t>(root + 1) << 32,
        )
        for axis in range(ndim):
            signature = mix(signature, shape[axis])
            if axis < INLINE_DIMS:
                call.dims[axis] = shape[axis]
        if ndim > INLINE_DIMS:
            call.long_shape = tuple([shape[axis] for axis in range(ndim)])
        call.signature = signature | 1
        locate(call)
        if peer < 0:
            call.lane, call.number = -1, self.collectives
            self.collectives += 1
        else:
            if receiving:
                call.lane = <int64_t>peer * self.size + self.rank
            else:
                call.lane = <int64_t>self.rank * self.size + peer
            call.number = self.messages[2 * peer + receiving]
            self.messages[2 * peer + receiving] += 1
        remember(call)
        if self.unchecked is not None and peer != self.rank:
            self.unchecked.append(call)
        return call

    def note(self, op, dtype=None, tuple shape=None, reduction=None, int root=-1, int peer=-1):
        """Record a call, and give it its number."""
        cdef int64_t[64] dims
        cdef int ndim = -1 if shape is None else min(len(shape), 64)
        if peer >= self.size:
            raise ValueError(f"there is no rank {peer}")
        for axis in range(ndim):
            dims[axis] = shape[axis]
        return self.record(
            OP_CODES[op], DTYPE_CODES[dtype], ndim, dims, REDUCTION_CODES[reduction], root, peer
        )

    def aside(self, op):
        """A call that takes no number, because no other rank's call is compared with it."""
        cdef Call call = Call.__new__(Call)
        call.op, call.group, call.lane = OP_CODES[op], self.id, -2
        call.code = call.reduction = call.root = call.peer = -1
        locate(call)
        remember(call)
        return call

    def message_counts(self):
        """How many messages were sent to and received from each peer that had any."""
        return [
            (peer, self.messages[2 * peer], self.messages[2 * peer + 1])
            for peer in range(self.size)
            if self.messages[2 * peer] or self.messages[2 * peer + 1]
        ]


def recent(int most=HISTORY):
    """This process's latest calls, oldest first."""
    cdef uint64_t count = min(recorded, <uint64_t>min(most, HISTORY))
    return [history[index % HISTORY] for index in range(recorded - count, recorded)]


def by_lane(list calls):
    cdef Call call
    cdef dict lanes = {}
    for call in calls:
        lanes.setdefault(call.lane, []).append(call)
    return lanes


def signatures(list calls):
    packed = bytearray(8 * len(calls))
    cdef unsigned char *data = packed
    cdef Call call
    cdef int shift
    for call in calls:
        for shift in range(8):
            data[shift] = (call.signature >> 8 * shift) & 0xFF
        data += 8
    return packed


cdef inline bint wait_for(Bell *bell, Poll poll, void *subject, double seconds) noexcept:
    if seconds <= 0:
        return poll(subject)
    if bell_spin(poll, subject):
        return True
    with nogil:
        return bell_wait(bell, poll, subject, seconds)


@cython.final
cdef class Board:
    """As a handle, it is done when every rank has come to the collective last given to `arrive`."""

    @staticmethod
    def nbytes(size):
        return board_nbytes(size)

    def __init__(self, memory, int rank, int size):
        self.memory = memory
        if <size_t>self.memory.shape[0] < board_nbytes(size):
            raise ValueError("the memory is too small for a board")
        self.c.rank, self.c.size = rank, size
        self.c.counts = <Counts *>calloc(size, sizeof(Counts))
        if self.c.counts == NULL:
            raise MemoryError
        board_attach(&self.c, <char *>&self.memory[0])

    def __dealloc__(self):
        free(self.c.counts)

    @property
    def agreed(self):
        return <bint>self.c.agreed

    @property
    def blocking(self):
        return <bint>self.c.blocking

    cpdef void arrive(self, Call call, bint blocking) noexcept:
        board_arrive(&self.c, call.number, call.signature, blocking)

    def done(self):
        return self.wait(0)

    cpdef bint wait(self, double seconds) noexcept:
        return wait_for(self.c.bell, board_met, &self.c, seconds)

    cpdef bint wait_room(self, int peer, double seconds) noexcept:
        cdef Watch watch = Watch(&self.c, peer, board_room(&self.c, peer))
        return wait_for(board_own_bell(&self.c), board_accepted, &watch, seconds)

    cpdef bint wait_accepted(self, int peer, double seconds) noexcept:
        """Whether the peer has accepted every message offered to it."""
        cdef Watch watch = Watch(&self.c, peer, self.c.counts[peer].offered)
        return wait_for(board_own_bell(&self.c), board_accepted, &watch, seconds)

    cpdef bint wait_offered(self, int peer, double seconds) noexcept:
        cdef Watch watch = Watch(&self.c, peer, 0)
        return wait_for(board_own_bell(&self.c), board_offered, &watch, seconds)

    cpdef void offer(self, Call call, bint ring) noexcept:
        board_offer(&self.c, call.peer, call.signature)
        if ring:
            board_ring(&self.c, call.peer)

    cpdef void ring(self, int peer) noexcept:
        board_ring(&self.c, peer)

    cpdef bint accept(self, Call call) noexcept:
        """Take the peer's offer; False if it is not the message that `call` expects."""
        return board_accept(&self.c, call.peer, call.signature)
