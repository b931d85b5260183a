/* One NCCL communicator, and its two threads. Neither ever takes the GIL.

   The launcher (launcher.c) makes the calls in which NCCL may connect. Those block until the peers
   come, and nothing wakes them reliably, so the program's threads stay out of them. A non-blocking
   communicator would start a thread for every call.

   The watchdog (watchdog.c) aborts the communicator, when it is told to or when the program can't
   tell it. */
#pragma once
#include <pthread.h>
#include <semaphore.h>

#include "alarm.h"
#include "libraries.h"

typedef enum {
    INIT, ALL_REDUCE, REDUCE, REDUCE_SCATTER, ALL_GATHER, BROADCAST, MESSAGES, RECORD, AWAIT
} Kind;

typedef struct {
    void *data;
    size_t nbytes;
    int peer, sending;
} Message;

typedef struct Command {
    Kind kind;
    void *stream, *x, *out, *event;
    size_t count; /* of elements, or of messages */
    int type, reduction, root;
    Message *messages;
    struct Command *next;
} Command;

/* An event. A channel's slots are reused and never unlinked, so the watchdog needs no lock. */
typedef struct Slot {
    void *event;
    _Atomic uint64_t turn;      /* it has been recorded once the launcher has made so many calls */
    _Atomic int64_t ticks_left; /* until its deadline; 0 if it has none */
    _Atomic int expired;
    struct Slot *next, *next_free;
} Slot;

typedef struct {
    const Cuda *cuda;
    const Nccl *nccl;
    void *context;
    int rank, size;
    UniqueId id;
    void *_Atomic comm;

    _Atomic int inside;   /* the threads that are in NCCL */
    _Atomic int stopped;  /* no thread may enter it any more */
    _Atomic int aborting; /* it stopped with work that may never finish */
    _Atomic int threads;  /* ours that still use this struct */
    _Atomic int graphs;   /* the live ones that hold a call */
    _Atomic int failed;
    char error[512]; /* written once, before `failed` */

    pthread_mutex_t lock;
    pthread_cond_t changed;
    Command *first, *last; /* under `lock` */
    _Atomic uint64_t deferred, launched;

    sem_t wake;
    Slot *_Atomic slots;
    Alarm *_Atomic alarm;
} Channel;

/* launcher.c */
void channel_init(Channel *);
int channel_start_thread(Channel *, void *(*body)(void *)); /* gives an errno */
void *channel_launcher(void *channel);
void channel_run(Channel *, const Command *); /* on this thread; a failure sets `failed` */
uint64_t channel_defer(Channel *, const Command *); /* gives its turn; 0 if out of memory */
void channel_await(Channel *, uint64_t turn, double seconds);
size_t channel_query(Channel *, Slot **, size_t count); /* how many, from the first, are passed */
int channel_join_graph(Channel *, void *graph); /* gives a CUDA status */
void channel_stop(Channel *);
void channel_destroy(Channel *); /* once it has stopped, with no thread inside */

/* watchdog.c */
void *channel_watchdog(void *channel);
void channel_abort(Channel *); /* returns at once */
void slot_set_deadline(Slot *, double seconds);
