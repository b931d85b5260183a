/* How the executor calls a backend that is built along with it, with no Python between them.

   This is private, and no part of the plugin API. Such a backend has a `_compiled` capsule with a
   CompiledChannel, beside its ordinary methods. It does every collective, takes strided spans, and
   compares the signatures of calls in band, so that a check costs no round of its own. */
#ifndef ANYCOMM_COMPILED_CHANNEL_H
#define ANYCOMM_COMPILED_CHANNEL_H

#include "span.h"
#include "wait.h"

#define COMPILED_CHANNEL_CAPSULE "anycomm.CompiledChannel"

/* In the order of the executor's tables of operations, dtypes and reductions. */
enum {
    OP_BARRIER,
    OP_BROADCAST,
    OP_ALL_GATHER,
    OP_GATHER,
    OP_SCATTER,
    OP_ALL_TO_ALL,
    OP_ALL_REDUCE,
    OP_REDUCE,
    OP_REDUCE_SCATTER
};
enum { I8 = 1, I16, I32, I64, U8, U16, U32, U64, F16, BF16, F32, F64 };
enum { SUM, PROD, MIN, MAX, AVG, BAND, BOR, BXOR };

/* A span that this rank lacks has no bytes. A broadcast's root has `x`, and the others `out`. */
typedef struct {
    int op, root, dtype, reduction;
    uint64_t signature;
    Span x, out;
} CollectiveCall;

/* It may be empty. It stays where it is until it has finished. */
typedef struct Message {
    Span span;
    uint64_t signature;
    int peer, sending;
    /* Written by the channel. If the signatures or lengths differ, nothing is received. */
    int finished, differs;
    /* The channel's own. */
    struct CompiledChannel *channel;
    struct Message *next;
    size_t moved;
    int stage;
} Message;

/* One thread at a time may call these. None blocks, and none needs the GIL. A poll is also done
   once `error` is set, or once the signatures differ. */
typedef struct CompiledChannel {
    void (*start_collective)(struct CompiledChannel *, const CollectiveCall *);
    Poll poll_collective; /* of the channel */
    void (*post)(struct CompiledChannel *, Message *);
    Poll poll_message; /* of a message; it advances all that are posted */
    /* Whether a peer that has no receive posted has sent a message. Any thread may ask. */
    int (*has_message)(struct CompiledChannel *, int peer);
    WaitWord *collective_word, *message_word;
    size_t posted_bytes; /* of the messages that have not finished */
    int differs;         /* the collective's signatures do, and nothing has been written */
    int error;           /* the backend's `_check` raises it */
} CompiledChannel;

#endif
