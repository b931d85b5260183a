"""The Backend methods, on the state machines in C."""

cimport cython
from cpython.buffer cimport PyBUF_SIMPLE, PyBuffer_Release, PyObject_GetBuffer
from libc.stdint cimport uint64_t, uintptr_t
from libc.stdlib cimport calloc, free
from libc.string cimport memset

import os

cdef extern from "channel.h" nogil:
    ctypedef struct WaitWord:
        pass
    ctypedef struct Transfer:
        char *data
        size_t nbytes
        size_t *unfinished
        int peer
    ctypedef struct Collective:
        int op, source "from", to, stacked, dtype, reduction
        const char *x
        char *out
        size_t nbytes
    ctypedef struct CChannel "Channel":
        int rank, size, single_copy, error, error_peer
        WaitWord *wait_word
        uint64_t probe
        Collective now
    enum: OP_BARRIER, OP_MOVE, OP_REDUCE, OP_REDUCE_SCATTER, EVERY_RANK
    enum: ECANCELED, EMSGSIZE
    enum: POLL_IDLE, POLL_DONE, POLL_MOVED
    ctypedef int (*Poll)(void *) noexcept nogil
    int spin_on(Poll, void *)
    int wait_on(WaitWord *, Poll, void *, double, double)
    double clock_now()
    WaitWord *own_wait_word(CChannel *)
    size_t channel_nbytes(int)
    int channel_attach(CChannel *, char *, int, int)
    void channel_release(CChannel *)
    int channel_probe(CChannel *, int, int, char *)
    void c_let_siblings_copy "let_siblings_copy"()
    int message_try(CChannel *, int, int, char *, size_t)
    void message_queue(CChannel *, int, Transfer *)
    int messages_advance(CChannel *)
    int collective_poll(void *)

cdef dict DTYPES = {
    name: code
    for code, name in enumerate(
        "int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 bfloat16 float32 float64".split()
    )
}
cdef dict REDUCTIONS = {name: code for code, name in enumerate("sum prod min max avg".split())}

cdef enum:
    KEEP_GIL_BYTES = 16384

# How long a poll may go on copying. Each return to Python may cost a wait for the GIL.
cdef double POLL_SECONDS = 2e-3


def let_siblings_copy():
    c_let_siblings_copy()


cdef inline char *address_of(buffer, size_t *nbytes) except? NULL:
    """The core keeps a buffer alive until its work is done."""
    cdef Py_buffer view
    if buffer is None:
        return NULL
    PyObject_GetBuffer(buffer, &view, PyBUF_SIMPLE)
    nbytes[0] = view.len
    PyBuffer_Release(&view)
    return <char *>view.buf


cdef int while_moving(Poll poll, void *subject, bint spin) noexcept nogil:
    cdef double end = clock_now() + POLL_SECONDS
    cdef int state = POLL_MOVED
    while state == POLL_MOVED and clock_now() < end:
        state = spin_on(poll, subject) if spin else poll(subject)
    return state


cdef struct Progress:
    CChannel *channel
    size_t unfinished


cdef int batch_poll(void *subject) noexcept nogil:
    cdef Progress *progress = <Progress *>subject
    cdef int moved = progress.unfinished and messages_advance(progress.channel)
    if not progress.unfinished or progress.channel.error:
        return POLL_DONE
    return POLL_MOVED if moved else POLL_IDLE


@cython.freelist(4)
cdef class Running:
    """A handle on the channel's collective or, as a Batch, on some of its messages."""

    cdef Channel channel
    cdef WaitWord *wait_word
    cdef Poll poll
    cdef void *subject

    def done(self):
        cdef int state
        self.channel.check()
        with nogil:
            state = while_moving(self.poll, self.subject, False)
        self.channel.check()
        return state == POLL_DONE

    def wait(self, double seconds):
        cdef bint finished
        self.channel.check()
        with nogil:
            finished = wait_on(self.wait_word, self.poll, self.subject, seconds, 0)
        self.channel.check()
        return finished


@cython.final
cdef class Batch(Running):
    cdef Progress progress
    cdef Transfer *transfers
    cdef size_t count

    def __dealloc__(self):
        # The channel's queues still point at unfinished transfers, which only a failure leaves.
        if self.progress.unfinished and self.channel is not None:
            self.channel.c.error = self.channel.c.error or ECANCELED
        free(self.transfers)


cdef class Channel:
    cdef CChannel c
    cdef unsigned char[::1] memory
    cdef object dtype, reduction  # the latest, and their codes
    cdef int[2] codes

    @staticmethod
    def nbytes(size):
        return channel_nbytes(size)

    def attach(self, memory, int rank, int size):
        self.memory = memory
        if not channel_attach(&self.c, <char *>&self.memory[0], rank, size):
            raise MemoryError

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
        self.close()

    def __dealloc__(self):
        channel_release(&self.c)

    @cython.final
    cdef inline int check(self) except -1:
        if self.c.error == EMSGSIZE:
            raise ValueError(f"rank {self.c.error_peer} sent a message of another size")
        if self.c.error:
            raise OSError(
                self.c.error,
                f"copying with rank {self.c.error_peer} failed: {os.strerror(self.c.error)}",
            )
        return 0

    def supports(self, op, dtype, reduction, nbytes):
        return True

    def post(self, sends, recvs, stream):
        cdef Batch batch = None
        cdef Transfer *transfer
        cdef char *data
        cdef size_t nbytes = 0
        cdef int receiving, peer
        self.check()
        for receiving in range(2):
            transfers = recvs if receiving else sends
            for buffer, peer in <tuple>transfers if type(transfers) is tuple else tuple(transfers):
                data = address_of(buffer, &nbytes)
                if message_try(&self.c, receiving, peer, data, nbytes):
                    continue
                if batch is None:
                    batch = self.new_batch(len(sends) + len(recvs))
                transfer = &batch.transfers[batch.count]
                batch.count += 1
                transfer.data, transfer.nbytes, transfer.peer = data, nbytes, peer
                transfer.unfinished = &batch.progress.unfinished
                message_queue(&self.c, receiving, transfer)
        if batch is not None and sends:
            with nogil:
                messages_advance(&self.c)  # so that the receivers can start
        return batch

    cdef Batch new_batch(self, size_t most):
        cdef Batch batch = Batch.__new__(Batch)
        batch.transfers = <Transfer *>calloc(most, sizeof(Transfer))
        if batch.transfers == NULL:
            raise MemoryError
        batch.channel, batch.progress.channel = self, &self.c
        batch.wait_word, batch.poll, batch.subject = own_wait_word(&self.c), batch_poll, &batch.progress
        return batch

    @cython.final
    cdef object start(self, int op, x, out, int source, int to, bint stacked, reduction, bint block):
        cdef Collective *now = &self.c.now
        cdef size_t x_bytes = 0, out_bytes = 0
        cdef int state = POLL_IDLE
        self.check()
        memset(now, 0, sizeof(Collective))
        now.op, now.source, now.to, now.stacked = op, source, to, stacked
        now.x = address_of(x, &x_bytes)
        now.out = address_of(out, &out_bytes)
        now.nbytes = out_bytes if x is None else x_bytes // <size_t>self.c.size if stacked else x_bytes
        if reduction is not None:
            dtype = x.dtype
            if dtype is not self.dtype or reduction is not self.reduction:
                self.codes[0], self.codes[1] = DTYPES[dtype], REDUCTIONS[reduction]
                self.dtype, self.reduction = dtype, reduction
            now.dtype, now.reduction = self.codes[0], self.codes[1]
        if now.nbytes * self.c.size <= KEEP_GIL_BYTES:
            state = collective_poll(&self.c)
            if block and state != POLL_DONE:
                state = spin_on(collective_poll, &self.c)
        if state == POLL_DONE:
            self.check()
            return None
        cdef Running running = Running.__new__(Running)
        running.channel, running.wait_word = self, self.c.wait_word
        running.poll, running.subject = collective_poll, &self.c
        return running

    def barrier(self, stream, block):
        return self.start(OP_BARRIER, None, None, EVERY_RANK, EVERY_RANK, False, None, block)

    def all_gather(self, x, out, stream, block):
        return self.start(OP_MOVE, x, out, EVERY_RANK, EVERY_RANK, False, None, block)

    def all_to_all(self, x, out, stream, block):
        return self.start(OP_MOVE, x, out, EVERY_RANK, EVERY_RANK, True, None, block)

    def broadcast(self, x, root, stream, block):
        return self.start(OP_MOVE, x, x, root, EVERY_RANK, False, None, block)

    def gather(self, x, out, root, stream, block):
        return self.start(OP_MOVE, x, out, EVERY_RANK, root, False, None, block)

    def scatter(self, x, out, root, stream, block):
        return self.start(OP_MOVE, x, out, root, EVERY_RANK, True, None, block)

    def all_reduce(self, x, out, reduction, stream, block):
        return self.start(OP_REDUCE, x, out, EVERY_RANK, EVERY_RANK, False, reduction, block)

    def reduce(self, x, out, reduction, root, stream, block):
        return self.start(OP_REDUCE, x, out, EVERY_RANK, root, False, reduction, block)

    def reduce_scatter(self, x, out, reduction, stream, block):
        return self.start(OP_REDUCE_SCATTER, x, out, EVERY_RANK, EVERY_RANK, True, reduction, block)
