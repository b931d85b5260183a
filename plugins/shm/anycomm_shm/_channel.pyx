"""The Backend methods, on the state machines in C. The executor calls those directly."""

cimport cython
from compiled_channel cimport (
    COMPILED_CHANNEL_CAPSULE, OP_ALL_GATHER, OP_ALL_REDUCE, OP_ALL_TO_ALL, OP_BARRIER, OP_BROADCAST,
    OP_GATHER, OP_REDUCE, OP_REDUCE_SCATTER, OP_SCATTER, CollectiveCall, CompiledChannel, Message,
)
from cpython.buffer cimport PyBUF_SIMPLE, PyBuffer_Release, PyObject_GetBuffer
from cpython.pycapsule cimport PyCapsule_New
from libc.stdint cimport uint64_t, uintptr_t
from libc.stdlib cimport calloc, free
from span cimport Span
from wait cimport POLL_DONE, Poll, WaitWord, poll_while_moving, wait_on

import os

cdef extern from "channel.h" nogil:
    ctypedef struct CChannel "Channel":
        CompiledChannel base
        int rank, error_peer, single_copy
        uint64_t probe
    enum: ECANCELED
    size_t channel_nbytes(int)
    int channel_attach(CChannel *, char *, int, int)
    void channel_withdraw(CChannel *)
    void channel_release(CChannel *)
    int channel_probe(CChannel *, int, int, char *)
    void c_let_siblings_copy "let_siblings_copy"()
    void message_post(CompiledChannel *, Message *)
    int message_poll(void *) noexcept
    void collective_start(CompiledChannel *, const CollectiveCall *)
    int collective_poll(void *) noexcept

cdef list DTYPES = (
    "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 "
    "float16 bfloat16 float32 float64".split()
)
cdef list REDUCTIONS = "sum prod min max avg".split()


def let_siblings_copy():
    c_let_siblings_copy()


cdef Span span_of(buffer) except *:
    """The core keeps a buffer alive until its work is done."""
    cdef Py_buffer view
    if buffer is None:
        return Span(NULL, 0, NULL)
    PyObject_GetBuffer(buffer, &view, PyBUF_SIMPLE)
    PyBuffer_Release(&view)
    return Span(<char *>view.buf, view.len, NULL)


cdef struct Batch:
    Message *messages
    size_t count, finished


cdef int batch_poll(void *subject) noexcept nogil:
    cdef Batch *batch = <Batch *>subject
    while batch.finished < batch.count:
        state = message_poll(&batch.messages[batch.finished])
        if not batch.messages[batch.finished].finished:
            return state
        batch.finished += 1
    return POLL_DONE


@cython.final
cdef class Running:
    """A handle on the channel's collective, or on a batch of its messages."""

    cdef Channel channel
    cdef WaitWord *word
    cdef Poll poll
    cdef void *subject
    cdef Batch batch

    def __dealloc__(self):
        # The channel's queues still point at unfinished messages, which only a failure leaves.
        if self.batch.finished < self.batch.count and self.channel is not None:
            self.channel.c.base.error = self.channel.c.base.error or ECANCELED
        free(self.batch.messages)

    cdef int check(self) except -1:
        cdef Batch *batch = &self.batch
        differs = batch.finished < batch.count and batch.messages[batch.finished].differs
        self.channel._check(batch.messages[batch.finished].peer if differs else -1)
        return 0

    def done(self):
        self.check()
        with nogil:
            state = poll_while_moving(self.poll, self.subject)
        self.check()
        return state == POLL_DONE

    def wait(self, double seconds):
        self.check()
        with nogil:
            finished = wait_on(self.word, self.poll, self.subject, seconds, 0)
        self.check()
        return finished


cdef class Channel:
    cdef CChannel c
    cdef unsigned char[::1] memory
    cdef readonly object _compiled

    @staticmethod
    def nbytes(size):
        return channel_nbytes(size)

    def attach(self, memory, int rank, int size):
        self.memory = memory
        if not channel_attach(&self.c, <char *>&self.memory[0], rank, size):
            raise MemoryError
        self._compiled = PyCapsule_New(&self.c.base, COMPILED_CHANNEL_CAPSULE, NULL)

    def probe_address(self):
        return <uintptr_t>&self.c.probe

    def probe(self, peers):
        """Whether this process may read and write all these: pairs of a pid and its probe."""
        for peer, (pid, address) in enumerate(peers):
            if not channel_probe(&self.c, peer, pid, <char *><uintptr_t>address):
                return False
        return True

    def use_single_copy(self, bint allowed):
        self.c.single_copy = allowed

    def close(self):
        channel_release(&self.c)
        self.memory = None

    def abort(self):
        channel_withdraw(&self.c)
        self.close()
        return True

    def __dealloc__(self):
        channel_release(&self.c)

    cpdef _check(self, int differing_peer):
        """Raise the channel's error, or that of a message from this peer; -1 is none."""
        cdef int error = self.c.base.error
        if error:
            reason = os.strerror(error)
            raise OSError(error, f"copying with rank {self.c.error_peer} failed: {reason}")
        if differing_peer >= 0:
            raise ValueError(f"rank {differing_peer} sent a message of another size")

    def supports(self, op, dtype, reduction, nbytes):
        return True

    def post(self, sends, recvs, stream):
        cdef Running running = Running.__new__(Running)
        cdef Batch *batch = &running.batch
        cdef Message *message
        self._check(-1)
        batch.messages = <Message *>calloc(len(sends) + len(recvs) + 1, sizeof(Message))
        if batch.messages == NULL:
            raise MemoryError
        running.channel, running.word = self, self.c.base.message_word
        running.poll, running.subject = batch_poll, batch
        for sending, transfers in ((True, sends), (False, recvs)):
            for buffer, peer in transfers:
                message = &batch.messages[batch.count]
                message.span, message.peer, message.sending = span_of(buffer), peer, sending
                message_post(&self.c.base, message)
                batch.count += 1
        return None if running.done() else running

    cdef object start(self, int op, x, out, reduction, int root):
        cdef CollectiveCall call = CollectiveCall(op, root, 0, 0, 0, span_of(x), span_of(out))
        cdef Running running = Running.__new__(Running)
        self._check(-1)
        if reduction is not None:
            call.dtype, call.reduction = DTYPES.index(x.dtype), REDUCTIONS.index(reduction)
        collective_start(&self.c.base, &call)
        running.channel, running.word = self, self.c.base.collective_word
        running.poll, running.subject = collective_poll, &self.c
        return running

    def barrier(self, stream, block):
        return self.start(OP_BARRIER, None, None, None, -1)

    def all_gather(self, x, out, stream, block):
        return self.start(OP_ALL_GATHER, x, out, None, -1)

    def all_to_all(self, x, out, stream, block):
        return self.start(OP_ALL_TO_ALL, x, out, None, -1)

    def broadcast(self, x, root, stream, block):
        if root == self.c.rank:
            return self.start(OP_BROADCAST, x, None, None, root)
        return self.start(OP_BROADCAST, None, x, None, root)

    def gather(self, x, out, root, stream, block):
        return self.start(OP_GATHER, x, out, None, root)

    def scatter(self, x, out, root, stream, block):
        return self.start(OP_SCATTER, x, out, None, root)

    def all_reduce(self, x, out, reduction, stream, block):
        return self.start(OP_ALL_REDUCE, x, out, reduction, -1)

    def reduce(self, x, out, reduction, root, stream, block):
        return self.start(OP_REDUCE, x, out, reduction, root)

    def reduce_scatter(self, x, out, reduction, stream, block):
        return self.start(OP_REDUCE_SCATTER, x, out, reduction, -1)
