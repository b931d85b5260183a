from alarm cimport Alarm
from libc.stdint cimport int64_t, uint64_t

from anycomm_nccl.libraries cimport Cuda, Nccl, UniqueId


cdef extern from "channel.h" nogil:
    ctypedef enum Kind:
        INIT, ALL_REDUCE, REDUCE, REDUCE_SCATTER, ALL_GATHER, BROADCAST, MESSAGES, RECORD, AWAIT

    ctypedef struct Message:
        void *data
        size_t nbytes
        int peer, sending

    ctypedef struct Command:
        Kind kind
        void *stream
        void *x
        void *out
        void *event
        size_t count
        int type, reduction, root
        Message *messages

    ctypedef struct Slot:
        void *event
        uint64_t turn
        int64_t ticks_left
        int expired
        Slot *next
        Slot *next_free

    ctypedef struct Channel:
        const Cuda *cuda
        const Nccl *nccl
        void *context
        void *comm
        int rank, size
        UniqueId id
        int stopped, aborting, threads, graphs, failed
        char error[512]
        uint64_t deferred, launched
        Slot *slots
        Alarm *alarm

    void channel_init(Channel *)
    int channel_start_thread(Channel *, void *(*)(void *) noexcept nogil)
    void *channel_launcher(void *) noexcept
    void *channel_watchdog(void *) noexcept
    void channel_run(Channel *, const Command *)
    uint64_t channel_defer(Channel *, const Command *)
    void channel_await(Channel *, uint64_t turn, double seconds)
    size_t channel_query(Channel *, Slot **, size_t count)
    int channel_join_graph(Channel *, void *graph)
    void channel_stop(Channel *)
    void channel_abort(Channel *)
    void channel_destroy(Channel *)
    void slot_set_deadline(Slot *, double seconds)
