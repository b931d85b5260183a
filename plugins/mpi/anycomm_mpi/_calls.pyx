"""Each Backend method as MPI's own call, made on the library that mpi4py has loaded.

This spares a microsecond of Python and of mpi4py's reading of arguments. It is built without
mpi.h, so that one binary serves every MPI: a handle, whether an int or a pointer, is passed as one
machine word, which on 64-bit Linux comes to the same.
"""

cimport cython
from cpython.buffer cimport PyBUF_SIMPLE, PyBuffer_Release, PyObject_GetBuffer
from cpython.pycapsule cimport PyCapsule_New
from libc.stdint cimport uintptr_t
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy
from wire cimport WIRE_CAPSULE, Wire

from anycomm_mpi import _library
from anycomm_mpi._types import MPI, OPS, TYPES

cdef extern from "extremes.h":
    ctypedef void (*UserFunction)(void *, void *, int *, void *) noexcept nogil
    enum: UNSIGNED, SIGNED, FLOATING
    UserFunction extreme(bint is_max, int kind, int itemsize)

cdef extern from "nudge.h":
    int allow_nudges(uintptr_t self, uintptr_t iprobe, uintptr_t create_keyval, uintptr_t set_attr)
    void nudge() noexcept nogil

# A blocking call takes its nonblocking twin's arguments, and ignores the last one, the request.
ctypedef uintptr_t Word
ctypedef int (*Transfer)(char *, int, Word, int, int, Word, Word *) noexcept nogil
ctypedef int (*Sendrecv)(
    char *, int, Word, int, int, char *, int, Word, int, int, Word, Word *
) noexcept nogil
ctypedef int (*Test)(Word *, int *, Word *) noexcept nogil
ctypedef int (*Iprobe)(int, int, Word, int *, Word *) noexcept nogil
ctypedef int (*OpCreate)(UserFunction, int, Word *) noexcept nogil
ctypedef int (*Barrier)(Word, Word *) noexcept nogil
ctypedef int (*Bcast)(char *, int, Word, int, Word, Word *) noexcept nogil
ctypedef int (*Move)(char *, int, Word, char *, int, Word, Word, Word *) noexcept nogil
ctypedef int (*RootedMove)(char *, int, Word, char *, int, Word, int, Word, Word *) noexcept nogil
ctypedef int (*Reduce)(char *, char *, int, Word, Word, Word, Word *) noexcept nogil
ctypedef int (*RootedReduce)(char *, char *, int, Word, Word, int, Word, Word *) noexcept nogil

cdef enum:
    BARRIER, BCAST, ALLGATHER, ALLTOALL, GATHER, SCATTER, ALLREDUCE, REDUCE, REDUCE_SCATTER, KINDS

cdef enum:
    STATUS_WORDS = 16  # more than any library's MPI_Status
    MESSAGE_BYTES = 1 << 30  # Open MPI 5 refuses counts over 2**31
    REDUCTION_BYTES = 16 << 20  # a reduction takes scratch memory as large as its buffer
    ASK_BYTES = 128 << 10  # from here, asking who works in place is quicker than a copy
    ASK_BYTES_BETWEEN_HOSTS = 1 << 20


cdef Word word(number) except? 0:
    return number & (2**64 - 1)


cdef Word function(name) except 0:
    return _library.function(f"MPI_{name}")


cdef Transfer isend = <Transfer>function("Isend"), irecv = <Transfer>function("Irecv")
cdef Transfer recv = <Transfer>function("Recv")
cdef Sendrecv sendrecv = <Sendrecv>function("Sendrecv")
cdef Test test = <Test>function("Test")
cdef Iprobe iprobe = <Iprobe>function("Iprobe")
cdef Word[2][KINDS] COLLECTIVES  # nonblocking, and blocking
for _kind, _name in enumerate(
    "Barrier Bcast Allgather Alltoall Gather Scatter Allreduce Reduce Reduce_scatter_block".split()
):
    COLLECTIVES[0][<int>_kind] = function(f"I{_name.lower()}")
    COLLECTIVES[1][<int>_kind] = function(_name)

cdef char *IN_PLACE = <char *>word(int(MPI.IN_PLACE))
cdef Word BYTE = word(MPI.BYTE.handle), INT = word(MPI.INT.handle), MAX = word(MPI.MAX.handle)
# MPICH reads a reduce's in-place marker as an address at any root but 0.
cdef bint REDUCES_IN_PLACE_ANYWHERE = MPI.get_vendor()[0] == "Open MPI"


cdef inline int check(int code) except -1:
    if code:
        raise MPI.Exception(code)
    return 0


check(allow_nudges(
    word(MPI.COMM_SELF.handle), function("Iprobe"), function("Comm_create_keyval"),
    function("Comm_set_attr"),
))


cdef int start_on_wire(
    Wire *wire, int sending, char *data, int nbytes, int peer, Word *request
) noexcept nogil:
    return (isend if sending else irecv)(data, nbytes, BYTE, peer, 0, wire.channel, request)


cdef int test_on_wire(Word *request, int *finished) noexcept nogil:
    cdef Word[STATUS_WORDS] status
    return test(request, finished, status)


cdef int probe_on_wire(Wire *wire, int peer, int *found) noexcept nogil:
    cdef Word[STATUS_WORDS] status
    cdef int code = iprobe(peer, 0, wire.channel, found, status)
    # Open MPI reads the network only after it has looked.
    return code if code or found[0] else iprobe(peer, 0, wire.channel, found, status)


@cython.final
cdef class Reduction:
    """MPI's handles for one dtype and reduction."""

    cdef Word datatype, op
    cdef size_t itemsize
    cdef bint average


cdef dict REDUCTIONS = {}


cdef int add_reductions(str dtype, int kind, int itemsize) except -1:
    cdef Reduction reduction
    for name in ("sum", "prod", "min", "max", "avg"):
        reduction = Reduction.__new__(Reduction)
        reduction.itemsize, reduction.average = itemsize, name == "avg"
        if name in ("min", "max") and not (kind == SIGNED and dtype in TYPES):
            reduction.datatype = word(getattr(MPI, f"INT{8 * itemsize}_T").handle)
            user_function = extreme(name == "max", kind, itemsize)
            check((<OpCreate>function("Op_create"))(user_function, True, &reduction.op))
        elif dtype in TYPES and (kind == FLOATING or name != "avg"):
            reduction.datatype = word(TYPES[dtype].handle)
            reduction.op = word(OPS.get(name, MPI.SUM).handle)
        else:
            continue
        REDUCTIONS.setdefault(dtype, {})[name] = reduction
    return 0


for _bits in (8, 16, 32, 64):
    add_reductions(f"int{_bits}", SIGNED, _bits // 8)
    add_reductions(f"uint{_bits}", UNSIGNED, _bits // 8)
for _dtype, _itemsize in (("float16", 2), ("bfloat16", 2), ("float32", 4), ("float64", 8)):
    add_reductions(_dtype, FLOATING, _itemsize)


@cython.final
@cython.freelist(8)
cdef class Transfers:
    """A handle on the MPI requests of one `post`."""

    cdef Word *requests
    cdef Word only
    cdef size_t count, finished, room

    def __dealloc__(self):
        if self.requests != &self.only:
            free(self.requests)

    cdef int make_room(self, size_t more) except -1:
        if self.count + more <= self.room:
            return 0
        cdef Word *larger = <Word *>malloc((self.count + more) * sizeof(Word))
        if larger == NULL:
            raise MemoryError
        memcpy(larger, self.requests, self.count * sizeof(Word))
        if self.requests != &self.only:
            free(self.requests)
        self.requests, self.room = larger, self.count + more
        return 0

    cdef int poll(self) noexcept nogil:
        cdef Word[STATUS_WORDS] status
        cdef int code = 0, flag = True
        while self.finished < self.count and flag and not code:
            code = test(&self.requests[self.finished], &flag, status)
            self.finished += flag != 0
        return code

    def done(self):
        with nogil:
            code = self.poll()
        check(code)
        return self.finished == self.count


@cython.final
@cython.freelist(4)
cdef class Collective:
    """One collective as a series of MPI calls, all blocking or none, since the two don't match.

    In an all_gather or all_reduce all ranks or none must work in place, and a rank can't know what
    the others do. In a small call none does, and an input that overlaps the output is copied. In a
    large one the ranks ask each other, and all do if any must.
    """

    cdef int kind, root, rank, size
    cdef Word comm, request, datatype, op
    cdef char *source
    cdef char *target
    cdef char *own             # where the input lies in a call made in place
    cdef char *scratch
    cdef char *result          # where the scratch memory is copied to at the end, if anywhere
    cdef size_t nbytes, offset, itemsize  # nbytes is of one row
    cdef int in_place, any_in_place
    cdef bint block, average, must_ask, asked, in_flight, finished
    cdef double[8] inline_scratch

    def __dealloc__(self):
        if self.scratch != <char *>self.inline_scratch and not self.in_flight:
            free(self.scratch)

    cdef int allocate(self, size_t nbytes) except -1:
        cdef bint fits = nbytes <= sizeof(self.inline_scratch)
        self.scratch = <char *>self.inline_scratch if fits else <char *>malloc(nbytes)
        if self.scratch == NULL:
            raise MemoryError
        return 0

    cdef int settle_overlap(self, char *own, size_t ask_bytes) except -1:
        self.own, self.in_place = own, self.source == own
        self.must_ask = self.nbytes >= ask_bytes
        if self.in_place and not self.must_ask:
            self.allocate(self.nbytes)
            self.source = <char *>memcpy(self.scratch, own, self.nbytes)
        return 0

    @cython.cdivision(True)
    cdef int next_call(self) noexcept nogil:
        cdef Word call = COLLECTIVES[self.block][self.kind], comm = self.comm
        cdef Word *request = &self.request
        if self.must_ask:
            self.must_ask, self.asked = False, True
            return (<Reduce>COLLECTIVES[self.block][<int>ALLREDUCE])(
                <char *>&self.in_place, <char *>&self.any_in_place, 1, INT, MAX, comm, request
            )
        if self.asked and self.any_in_place:
            if not self.in_place:
                memcpy(self.own, self.source, self.nbytes)
            self.source, self.asked = IN_PLACE, False
        cdef char *source = self.source
        cdef char *target = self.target
        cdef size_t piece = self.nbytes
        if self.kind in (ALLREDUCE, REDUCE):
            piece = min(self.nbytes - self.offset, <size_t>REDUCTION_BYTES)
            source += self.offset if source != IN_PLACE else 0
            target += self.offset if target != NULL else 0
            if self.kind == REDUCE and self.scratch != NULL:
                source = <char *>memcpy(self.scratch, source, piece)
        self.offset += piece
        self.finished = self.offset == self.nbytes
        cdef int count = <int>(piece // self.itemsize)
        if self.kind == BARRIER:
            return (<Barrier>call)(comm, request)
        if self.kind == BCAST:
            return (<Bcast>call)(source, count, BYTE, self.root, comm, request)
        if self.kind in (ALLGATHER, ALLTOALL):
            return (<Move>call)(source, count, BYTE, target, count, BYTE, comm, request)
        if self.kind in (GATHER, SCATTER):
            return (<RootedMove>call)(
                source, count, BYTE, target, count, BYTE, self.root, comm, request
            )
        if self.kind == REDUCE:
            return (<RootedReduce>call)(
                source, target, count, self.datatype, self.op, self.root, comm, request
            )
        return (<Reduce>call)(source, target, count, self.datatype, self.op, comm, request)

    @cython.cdivision(True)
    cdef int poll(self) noexcept nogil:
        cdef Word[STATUS_WORDS] status
        cdef int code, flag = False
        cdef size_t index
        while self.in_flight or not self.finished:
            if not self.in_flight:
                code = self.next_call()
                self.in_flight = not self.block
            else:
                code = test(&self.request, &flag, status)
                self.in_flight = not flag
                if not flag:
                    return code
            if code:
                return code
        if self.average and self.target != NULL and self.itemsize == sizeof(float):
            for index in range(self.nbytes // sizeof(float)):
                (<float *>self.target)[index] /= self.size
        elif self.average and self.target != NULL:
            for index in range(self.nbytes // sizeof(double)):
                (<double *>self.target)[index] /= self.size
        if self.result != NULL:
            memcpy(self.result, self.scratch, self.nbytes)
        return 0

    cdef object start(self):
        return None if self.advance() else self

    cdef bint advance(self) except -1:
        with nogil:
            code = self.poll()
        check(code)
        return not self.in_flight

    def done(self):
        return self.advance()


cdef class Calls:
    """The Backend methods of one MPI communicator."""

    cdef Word comm
    cdef int own_rank, ranks
    cdef bint host_only
    cdef object dtype, reduction  # of the latest reduction, and their handles
    cdef Reduction handles
    cdef size_t ask_bytes
    cdef Wire wire
    cdef readonly object _wire

    def connect(self, comm, bint host_only, bint one_host):
        self.comm, self.own_rank, self.ranks = word(comm.handle), comm.rank, comm.size
        self.host_only = host_only
        self.ask_bytes = ASK_BYTES if one_host else ASK_BYTES_BETWEEN_HOSTS
        self.wire.start, self.wire.test = start_on_wire, test_on_wire
        self.wire.probe = probe_on_wire
        self.wire.nudge, self.wire.channel = nudge, self.comm
        self._wire = PyCapsule_New(&self.wire, WIRE_CAPSULE, NULL)

    def _check(self, int code):
        check(code)

    @cython.final
    cdef inline char *address_of(self, buffer, size_t *nbytes) except? NULL:
        cdef Py_buffer view
        if buffer is None:
            return NULL
        if not self.host_only:  # device memory has no buffer protocol
            nbytes[0] = buffer.nbytes
            return <char *><Word>buffer.address
        PyObject_GetBuffer(buffer, &view, PyBUF_SIMPLE)
        nbytes[0] = view.len
        PyBuffer_Release(&view)
        return <char *>view.buf

    def supports(self, op, dtype, reduction, nbytes):
        if reduction is None:
            return nbytes <= MESSAGE_BYTES
        # CUDA-aware libraries can't be relied on to reduce device memory without blocking.
        fits = op != "reduce_scatter" or nbytes <= REDUCTION_BYTES
        return fits and self.host_only and reduction in REDUCTIONS[dtype]

    def post(self, sends, recvs, stream):
        cdef Transfers handle = Transfers.__new__(Transfers)
        cdef Py_ssize_t index, count = len(recvs), total = count + len(sends)
        cdef size_t nbytes = 0, start
        cdef int code = 0, peer
        cdef char *data
        handle.requests, handle.room = &handle.only, 1
        for index in range(total):
            buffer, peer = recvs[index] if index < count else sends[index - count]
            data, start = self.address_of(buffer, &nbytes), 0
            handle.make_room(total - index + (nbytes - 1) // MESSAGE_BYTES)
            with nogil:
                while start < nbytes and not code:
                    code = (irecv if index < count else isend)(
                        data + start, <int>min(nbytes - start, <size_t>MESSAGE_BYTES), BYTE,
                        peer, 0, self.comm, &handle.requests[handle.count],
                    )
                    handle.count, start = handle.count + 1, start + MESSAGE_BYTES
                if index == total - 1 and not code:
                    code = handle.poll()
            check(code)
        return None if handle.finished == handle.count else handle

    def receive(self, buffer, int peer):
        cdef Word[STATUS_WORDS] status
        cdef size_t nbytes = 0
        cdef char *data = self.address_of(buffer, &nbytes)
        with nogil:
            code = recv(data, <int>nbytes, BYTE, peer, 0, self.comm, status)
        check(code)

    @cython.final
    cdef Collective collective(self, int kind, x, out, reduction, int root, bint block):
        """Its `nbytes` is the smaller buffer's."""
        cdef Collective call = Collective.__new__(Collective)
        cdef size_t x_bytes = -1, out_bytes = -1
        call.kind, call.root, call.block, call.itemsize = kind, root, block, 1
        call.comm, call.rank, call.size = self.comm, self.own_rank, self.ranks
        call.source, call.target = self.address_of(x, &x_bytes), self.address_of(out, &out_bytes)
        call.nbytes = min(x_bytes, out_bytes) if kind != BARRIER else 0
        if reduction is not None:
            dtype = x.dtype
            if dtype is not self.dtype or reduction is not self.reduction:
                self.handles = REDUCTIONS[dtype][reduction]
                self.dtype, self.reduction = dtype, reduction
            call.datatype, call.op = self.handles.datatype, self.handles.op
            call.itemsize, call.average = self.handles.itemsize, self.handles.average
        return call

    def barrier(self, stream, block):
        return self.collective(BARRIER, None, None, None, 0, block).start()

    def broadcast(self, x, root, stream, block):
        return self.collective(BCAST, x, None, None, root, block).start()

    def gather(self, x, out, root, stream, block):
        return self.collective(GATHER, x, out, None, root, block).start()

    def scatter(self, x, out, root, stream, block):
        return self.collective(SCATTER, x, out, None, root, block).start()

    def all_to_all(self, x, out, stream, block):
        cdef Collective call = self.collective(ALLTOALL, x, out, None, 0, block)
        call.nbytes //= self.ranks
        return call.start()

    def all_gather(self, x, out, stream, block):
        cdef Collective call = self.collective(ALLGATHER, x, out, None, 0, block)
        cdef char *own = call.target + self.own_rank * call.nbytes
        cdef Word[STATUS_WORDS] status
        cdef int code = 0, count = <int>call.nbytes, rank = self.own_rank
        if self.host_only:
            call.settle_overlap(own, self.ask_bytes)
            return call.start()
        if call.source != own:  # only MPI can copy device memory here, so all work in place
            with nogil:
                code = sendrecv(
                    call.source, count, BYTE, rank, 0, own, count, BYTE, rank, 0, self.comm, status
                )
        check(code)
        call.source = IN_PLACE
        return call.start()

    def all_reduce(self, x, out, reduction, stream, block):
        cdef Collective call = self.collective(ALLREDUCE, x, out, reduction, 0, block)
        call.settle_overlap(call.target, self.ask_bytes)
        return call.start()

    def reduce(self, x, out, reduction, root, stream, block):
        cdef Collective call = self.collective(REDUCE, x, out, reduction, root, block)
        if call.source == call.target and (REDUCES_IN_PLACE_ANYWHERE or call.root == 0):
            call.source = IN_PLACE
        elif call.source == call.target:
            call.allocate(min(call.nbytes, <size_t>REDUCTION_BYTES))
        return call.start()

    def reduce_scatter(self, x, out, reduction, stream, block):
        cdef Collective call = self.collective(REDUCE_SCATTER, x, out, reduction, 0, block)
        # MPI's in-place form puts the result in the first row, and all ranks must use it.
        if call.target == call.source + self.own_rank * call.nbytes:
            call.allocate(call.nbytes)
            call.result, call.target = call.target, call.scratch
        return call.start()
