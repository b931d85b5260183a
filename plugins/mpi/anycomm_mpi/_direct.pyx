"""The common calls on host memory, made on the MPI library that mpi4py has loaded.

This spares a microsecond of Python and of mpi4py's reading of arguments. It is built without
mpi.h, so that one binary serves every MPI: a handle, whether an int or a pointer, is passed as one
machine word, which on 64-bit Linux comes to the same.
"""

cimport cython
from cpython.buffer cimport PyBUF_SIMPLE, PyBuffer_Release, PyObject_GetBuffer
from libc.stdint cimport uintptr_t
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy

from anycomm_mpi import _library
from anycomm_mpi._types import MESSAGE_BYTES, MPI, OPS, REDUCTION_BYTES, TYPES

ctypedef uintptr_t Word
ctypedef int (*Transfer)(char *, int, Word, int, int, Word, Word *) noexcept nogil
ctypedef int (*Test)(Word *, int *, Word *) noexcept nogil
ctypedef int (*Bcast)(char *, int, Word, int, Word) noexcept nogil
ctypedef int (*Allgather)(char *, int, Word, char *, int, Word, Word) noexcept nogil
ctypedef int (*Allreduce)(char *, char *, int, Word, Word, Word) noexcept nogil

cdef enum:
    STATUS_WORDS = 16  # more than any library's MPI_Status
    ASK_BYTES = 256 << 10  # from here, asking who works in place is quicker than a copy

cdef Transfer isend = <Transfer><Word>_library.function("MPI_Isend")
cdef Transfer irecv = <Transfer><Word>_library.function("MPI_Irecv")
cdef Transfer recv = <Transfer><Word>_library.function("MPI_Recv")
cdef Test test = <Test><Word>_library.function("MPI_Test")
cdef Bcast bcast = <Bcast><Word>_library.function("MPI_Bcast")
cdef Allgather allgather = <Allgather><Word>_library.function("MPI_Allgather")
cdef Allreduce allreduce = <Allreduce><Word>_library.function("MPI_Allreduce")

FOUND = NULL not in (
    <void *>isend, <void *>irecv, <void *>recv, <void *>test, <void *>bcast, <void *>allgather,
    <void *>allreduce,
)


cdef Word word(number) except? 0:
    return number & (2**64 - 1)


cdef char *IN_PLACE = <char *>word(int(MPI.IN_PLACE))
cdef Word BYTE = word(MPI.BYTE.handle), INT = word(MPI.INT.handle), MAX = word(MPI.MAX.handle)
cdef size_t MOST = MESSAGE_BYTES, PIECE = REDUCTION_BYTES


cdef inline int check(int code) except -1:
    if code:
        raise MPI.Exception(code)
    return 0


cdef inline char *address_of(buffer, size_t *nbytes) except NULL:
    cdef Py_buffer view
    PyObject_GetBuffer(buffer, &view, PyBUF_SIMPLE)
    nbytes[0] = view.len
    PyBuffer_Release(&view)
    return <char *>view.buf


@cython.final
@cython.freelist(4)
cdef class Request:
    cdef Word handle

    def done(self):
        cdef Word[STATUS_WORDS] status
        cdef int code, finished = 0
        with nogil:
            code = test(&self.handle, &finished, status)
        check(code)
        return finished != 0


cdef class Direct:
    """Goes before the class that has the calls in full, which takes whatever is left here."""

    cdef bint connected
    cdef Word comm
    cdef size_t row  # this rank
    cdef object dtype, reduction  # the latest, and their handles
    cdef Word kind, op
    cdef size_t itemsize

    def connect(self, comm):
        self.comm, self.row, self.connected = word(comm.handle), comm.rank, True

    def post(self, sends, recvs, stream):
        cdef Word[STATUS_WORDS] status
        cdef Word handle = 0
        cdef size_t nbytes = 0
        cdef int code, peer, finished = 0
        cdef char *data
        cdef Request request
        if self.connected and len(sends) + len(recvs) == 1:
            start = isend if sends else irecv
            buffer, peer = (sends or recvs)[0]
            data = address_of(buffer, &nbytes)
            if nbytes <= MOST:
                with nogil:
                    code = start(data, <int>nbytes, BYTE, peer, 0, self.comm, &handle)
                    code = code or test(&handle, &finished, status)
                check(code)
                if finished:
                    return None
                request = Request.__new__(Request)
                request.handle = handle
                return request
        return super(Direct, self).post(sends, recvs, stream)

    def receive_now(self, buffer, int peer):
        cdef Word[STATUS_WORDS] status
        cdef size_t nbytes = 0
        cdef char *data = address_of(buffer, &nbytes)
        with nogil:
            code = recv(data, <int>nbytes, BYTE, peer, 0, self.comm, status)
        check(code)

    def broadcast(self, x, int root, stream, block):
        if not (self.connected and block):
            return super(Direct, self).broadcast(x, root, stream, block)
        cdef size_t nbytes = 0
        cdef char *data = address_of(x, &nbytes)
        with nogil:
            code = bcast(data, <int>nbytes, BYTE, root, self.comm)
        check(code)

    # All ranks or none must work in place. In a small call none does, and an input that overlaps
    # the output is copied. In a large one all do if any must.

    @cython.final
    cdef int choose(self, char **source, char *own, size_t nbytes, char **copy) except -1:
        """Sets what MPI should read. `own` is where the input lies in a call made in place."""
        cdef int code, mine = source[0] == own, some = 0
        if nbytes >= ASK_BYTES:
            with nogil:
                code = allreduce(<char *>&mine, <char *>&some, 1, INT, MAX, self.comm)
                if some and not mine:
                    memcpy(own, source[0], nbytes)
            check(code)
            if some:
                source[0] = IN_PLACE
        elif mine:
            copy[0] = <char *>malloc(nbytes)
            if copy[0] == NULL:
                raise MemoryError
            source[0] = <char *>memcpy(copy[0], source[0], nbytes)
        return 0

    def all_gather(self, x, out, stream, block):
        if not (self.connected and block):
            return super(Direct, self).all_gather(x, out, stream, block)
        cdef size_t nbytes = 0, total = 0
        cdef char *source = address_of(x, &nbytes)
        cdef char *rows = address_of(out, &total)
        cdef char *copy = NULL
        self.choose(&source, rows + self.row * nbytes, nbytes, &copy)
        with nogil:
            code = allgather(source, <int>nbytes, BYTE, rows, <int>nbytes, BYTE, self.comm)
        free(copy)
        check(code)

    def all_reduce(self, x, out, reduction, stream, block):
        if not (self.connected and block):
            return super(Direct, self).all_reduce(x, out, reduction, stream, block)
        cdef size_t nbytes = 0, start = 0
        cdef char *source = address_of(x, &nbytes)
        cdef char *target = address_of(out, &nbytes)
        cdef char *copy = NULL
        cdef int code = 0
        dtype = x.dtype
        if dtype is not self.dtype or reduction is not self.reduction:
            self.kind, self.op = word(TYPES[dtype].handle), word(OPS[reduction].handle)
            self.dtype, self.reduction, self.itemsize = dtype, reduction, TYPES[dtype].size
        self.choose(&source, target, nbytes, &copy)
        with nogil, cython.cdivision(True):
            while start < nbytes and not code:
                code = allreduce(
                    source if source == IN_PLACE else source + start, target + start,
                    <int>(min(nbytes - start, PIECE) // self.itemsize), self.kind, self.op,
                    self.comm,
                )
                start += PIECE
        free(copy)
        check(code)
