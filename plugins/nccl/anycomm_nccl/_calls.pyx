"""The Backend's calls, as commands for NCCL."""

cimport cython
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from libc.stdint cimport uintptr_t

from anycomm_nccl._streams cimport NcclStreams
from anycomm_nccl.channel cimport (
    ALL_GATHER, ALL_REDUCE, BROADCAST, MESSAGES, REDUCE, REDUCE_SCATTER, Command, Kind, Message,
)
from anycomm_nccl.libraries cimport NCCL_UINT8

cdef extern from *:
    int leading_zeros "__builtin_clzll"(unsigned long long)

# nccl.h's numbers.
TYPES = {
    "int8": 0, "uint8": 1, "int32": 2, "uint32": 3, "int64": 4, "uint64": 5,
    "float16": 6, "float32": 7, "float64": 8, "bfloat16": 9,
}
REDUCTIONS = {"sum": 0, "prod": 1, "max": 2, "min": 3, "avg": 4}
cdef dict type_codes = TYPES, reduction_codes = REDUCTIONS


@cython.final
@cython.no_gc
cdef class Counts:
    """The least and the most elements that one kind of call has had, within a power of two."""

    cdef size_t least, most


cdef inline void *address_of(object buffer) except? NULL:
    return <void *><uintptr_t>buffer.address


cdef inline list rows_of(object buffer, int size):
    """Sending this rank's own row through NCCL too saves a launch."""
    if buffer is None:
        return []
    cdef Py_ssize_t row = buffer.nbytes // size
    return [(buffer[peer * row : (peer + 1) * row], peer) for peer in range(size)]


cdef class Calls:
    """NCCL connects at the first use of each algorithm, and of each peer and direction.

    A collective's type, reduction and size choose its algorithm. So a call is left to the launcher
    unless it lies between two like it that are close in size.
    """

    cdef readonly NcclStreams _supervisor
    cdef int count
    cdef dict counts
    cdef bytearray connected

    def _use(self, NcclStreams streams not None, int size):
        self._supervisor, self.count = streams, size
        self.counts, self.connected = {}, bytearray(2 * size)

    @cython.final
    cdef object collective(
        self, Kind kind, void *x, void *out, size_t count, int type, int reduction, int root, stream
    ):
        cdef Command command
        command.kind, command.x, command.out, command.count = kind, x, out, count
        command.type, command.reduction, command.root = type, reduction, root
        command.stream = <void *><uintptr_t>stream
        key = ((<int>kind * 16 + type) * 8 + reduction) * 64 + leading_zeros(count)
        cdef Counts seen = self.counts.get(key)
        if seen is not None and seen.least <= count <= seen.most:
            return self._supervisor.launch(&command, False)
        if seen is None:
            seen = self.counts[key] = Counts.__new__(Counts)
            seen.least = count
        seen.least, seen.most = min(seen.least, count), max(seen.most, count)
        return self._supervisor.launch(&command, True)

    @cython.final
    cdef object reducing(self, Kind kind, x, out, reduction, int root, stream):
        # NCCL counts the result's elements, and ignores the result's address off the root.
        result = x if out is None else out
        cdef void *source = address_of(x)
        return self.collective(
            kind, source, source if result is x else address_of(result), result.count,
            type_codes[x.dtype], reduction_codes[reduction], root, stream,
        )

    def post(self, sends, recvs, stream):
        cdef Command command
        cdef Message *message
        cdef bint may_connect = False
        cdef Py_ssize_t outgoing = len(sends), index = 0
        command.kind, command.count = MESSAGES, outgoing + len(recvs)
        command.stream = <void *><uintptr_t>stream
        command.messages = <Message *>PyMem_Malloc(command.count * sizeof(Message))
        if command.messages == NULL:
            raise MemoryError
        try:
            for data, peer in (*sends, *recvs):
                message = &command.messages[index]
                message[0] = Message(address_of(data), data.nbytes, peer, index < outgoing)
                may_connect |= not self.connected[2 * message.peer + message.sending]
                self.connected[2 * message.peer + message.sending] = True
                index += 1
            return self._supervisor.launch(&command, may_connect)
        finally:
            PyMem_Free(command.messages)

    def barrier(self, stream, block):
        # NCCL has no barrier, and drops an empty collective.
        cdef void *byte = self._supervisor.barrier_byte
        return self.collective(
            ALL_REDUCE, byte, byte, 1, NCCL_UINT8, reduction_codes["max"], 0, stream
        )

    def all_gather(self, x, out, stream, block):
        return self.collective(
            ALL_GATHER, address_of(x), address_of(out), x.nbytes, NCCL_UINT8, 0, 0, stream
        )

    def broadcast(self, x, root, stream, block):
        cdef void *data = address_of(x)
        return self.collective(BROADCAST, data, data, x.nbytes, NCCL_UINT8, 0, root, stream)

    def all_to_all(self, x, out, stream, block):
        return self.post(rows_of(x, self.count), rows_of(out, self.count), stream)

    def gather(self, x, out, root, stream, block):
        return self.post([(x, root)], rows_of(out, self.count), stream)

    def scatter(self, x, out, root, stream, block):
        return self.post(rows_of(x, self.count), [(out, root)], stream)

    def all_reduce(self, x, out, reduction, stream, block):
        return self.reducing(ALL_REDUCE, x, out, reduction, 0, stream)

    def reduce_scatter(self, x, out, reduction, stream, block):
        return self.reducing(REDUCE_SCATTER, x, out, reduction, 0, stream)

    def reduce(self, x, out, reduction, root, stream, block):
        return self.reducing(REDUCE, x, out, reduction, root, stream)
