/* Aborts a channel with no help from Python.

   The runtime acts first, if it can. It can't while the program waits for the device with the GIL
   held, or while a launch blocks on a full queue and holds CUDA's context lock. So this thread
   makes no CUDA call before NCCL has been told to stop its kernels. It keeps time by counting
   ticks, so a suspended process misses no deadline. */
#include <time.h>
#include <unistd.h>

#include "channel.h"

enum {
    TICK_MICROSECONDS = 100000,
    FAULT_TICKS = 3,     /* for the calls that can still finish */
    DEADLINE_TICKS = 30, /* for the runtime and the hub to diagnose a timeout first */
    QUERY_TICKS = 10,
};

void slot_set_deadline(Slot *slot, double seconds) {
    double ticks = seconds * 1e6 / TICK_MICROSECONDS;
    slot->ticks_left = ticks < 1e15 ? (int64_t)ticks + DEADLINE_TICKS : 0;
}

void channel_abort(Channel *channel) {
    channel->aborting = 1;
    channel_stop(channel);
}

/* Clears the deadlines that were met, though Python has had no chance to see that. */
static void *query_overdue(void *given) {
    Channel *channel = given;
    for (Slot *slot = channel->slots; slot; slot = slot->next) {
        int64_t ticks = slot->ticks_left;
        if (ticks > 0 && ticks <= QUERY_TICKS && slot->turn <= channel->launched &&
            query_relaxed(channel->cuda, slot->event) != CUDA_NOT_READY)
            slot->ticks_left = 0;
    }
    channel->threads--;
    return NULL;
}

/* A query may block, so it is another thread's. If it has no answer in time, the device is stuck. */
static int tick_deadlines(Channel *channel) {
    int expired = 0, nearly = 0;
    for (Slot *slot = channel->slots; slot; slot = slot->next) {
        int64_t ticks = slot->ticks_left;
        if (!ticks || !__atomic_compare_exchange_n(&slot->ticks_left, &ticks, ticks - 1, 0,
                                                   __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST))
            continue;
        nearly |= ticks - 1 == QUERY_TICKS;
        if (ticks == 1) expired = slot->expired = 1;
    }
    if (nearly) channel_start_thread(channel, query_overdue);
    return expired;
}

static void tick(Channel *channel) {
    struct timespec end;
    clock_gettime(CLOCK_REALTIME, &end);
    end.tv_nsec += 1000L * TICK_MICROSECONDS;
    end.tv_sec += end.tv_nsec / 1000000000;
    end.tv_nsec %= 1000000000;
    sem_timedwait(&channel->wake, &end);
}

/* ncclCommAbort frees what a thread inside NCCL is using, so such a thread is woken first. That
   isn't needed while a graph lives, since abort waits for it, and a revoked one's replays would
   hang. Before NCCL could revoke, only abort's own delay protects the thread. */
static void end_kernels(Channel *channel) {
    for (int waited = 0; channel->inside && waited < 20; waited++) usleep(1000);
    void *comm = channel->comm;
    int revokes = comm && channel->inside && !channel->graphs && channel->nccl->revoke;
    if (revokes) channel->nccl->revoke(comm, 0);
    while ((revokes || !comm) && channel->inside) usleep(10000);
    channel_destroy(channel);
}

void *channel_watchdog(void *given) {
    Channel *channel = given;
    int mode = CAPTURE_RELAXED, alarmed_for = 0;
    channel->cuda->set_context(channel->context);
    channel->cuda->exchange_capture_mode(&mode);
    for (; !channel->stopped; tick(channel)) {
        Alarm *alarm = channel->alarm;
        if (!alarm) continue;
        if (!alarm->disarmed && (alarm->fault_unread(alarm) || tick_deadlines(channel)))
            alarm->raised = 1;
        if (alarm->raised && ++alarmed_for > FAULT_TICKS) channel_abort(channel);
    }
    channel->alarm = NULL;
    if (channel->aborting) end_kernels(channel);
    channel->threads--;
    return NULL;
}
