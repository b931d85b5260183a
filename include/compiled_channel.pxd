from libc.stdint cimport uint64_t
from span cimport Span
from wait cimport Poll, WaitWord

cdef extern from "compiled_channel.h" nogil:
    const char *COMPILED_CHANNEL_CAPSULE
    enum: OP_BARRIER, OP_BROADCAST, OP_ALL_GATHER, OP_GATHER, OP_SCATTER, OP_ALL_TO_ALL
    enum: OP_ALL_REDUCE, OP_REDUCE, OP_REDUCE_SCATTER
    ctypedef struct CollectiveCall:
        int op, root, dtype, reduction
        uint64_t signature
        Span x, out
    ctypedef struct Message:
        Span span
        uint64_t signature
        int peer, sending, finished, differs
    ctypedef struct CompiledChannel:
        void (*start_collective)(CompiledChannel *, const CollectiveCall *) noexcept nogil
        Poll poll_collective
        void (*post)(CompiledChannel *, Message *) noexcept nogil
        Poll poll_message
        bint (*has_message)(CompiledChannel *, int) noexcept nogil
        WaitWord *collective_word
        WaitWord *message_word
        size_t posted_bytes
        int differs, error
