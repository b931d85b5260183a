/* One channel's shared memory, and the state machines that move data through it.

   Each shared field has one writer at a time, named beside it. A Channel is private to its
   process, and one thread at a time uses it. */
#ifndef ANYCOMM_CHANNEL_H
#define ANYCOMM_CHANNEL_H

#include <sys/types.h>
#include <sys/uio.h>

#include "compiled_channel.h"
#include "copy_choice.h"

#define CELLS 64
#define CELL_BYTES 48
#define SLOT_BYTES (512 << 10)
#define PIECE_BYTES (32 << 10) /* the most of a message that one cell announces */
#define BLOCKS 4               /* that each rank of a pair starts with */
#define SINGLE_COPY UINT32_MAX

/* One piece of a message, written by the sender. A small one shares the cache line of its flag. */
typedef struct {
    _Alignas(64) _Atomic uint32_t number; /* counts from 1 */
    uint32_t nbytes;                      /* or SINGLE_COPY, of all of it from `address` */
    uint64_t tag;                         /* of the message's signature and length */
    union {
        char data[CELL_BYTES];
        char *address;
        int block; /* that holds a larger piece, or -1 for the ring */
    };
} Cell;

/* From one rank to another. A ring and blocks follow it, for pieces too large for their cell. */
typedef struct {
    Cell cells[CELLS];
    /* Written by the receiver. */
    APART _Atomic uint32_t cells_read;
    _Atomic uint64_t bytes_read;
    /* The receiver's answer to a single copy: where it goes, or NULL to have it sent in pieces. */
    APART _Atomic uint32_t granted;
    char *destination;
    size_t piece;
    int wants_help;
    /* Both ends claim pieces of that copy. */
    _Atomic uint64_t claimed, copied;
    /* The part of the second rank's memory that the first is about to read or write, and whether
       the second has withdrawn it. See `channel_withdraw`. */
    APART struct iovec remote;
    _Atomic int withdrawn;
} Pipe;

/* Where a rank's arrays are, for single copies. */
typedef struct {
    char *x, *out;
    int willing; /* they are contiguous and, on rank 0, single copies are its choice */
    size_t taken; /* private: this process's pieces of a broadcast to that rank */
} Addresses;

/* What a rank publishes in one round of a collective. collectives.c says who writes `large`. */
typedef struct {
    APART _Atomic uint64_t round;
    uint64_t signature;
    union {
        char small[CELL_BYTES];
        Addresses addresses;
    };
    APART _Atomic size_t claimed; /* pieces of a broadcast, by this rank and by the root */
    APART char large[SLOT_BYTES];
} Slot;

typedef struct {
    WaitWord messages; /* the rank sleeps here while it waits for a message */
    Slot slots[2];
} RankArea;

/* This process's end of one pipe. */
typedef struct {
    Message *first, *last;
    Pipe *pipe;
    uint32_t cells, cells_read;
    uint64_t bytes, bytes_read;
    /* A sender times its large messages. */
    CopyChoice choices[SIZE_CLASSES], *choice;
    double started;
    /* A receiver notes the length of its latest large message, and whether it came in one copy. */
    size_t latest_bytes;
    int latest_single;
} End;

/* The blocks that this rank may write in for one peer, the most recently read last. */
typedef struct {
    int count, blocks[2 * BLOCKS];
} FreeBlocks;

#define EVERY_RANK (-1)

/* The collective that is running. */
typedef struct {
    CollectiveCall call;
    int from, to; /* the rank that has an input, and the one that has a result; or EVERY_RANK */
    int stacked;  /* `x` has a row for each rank */
    int reducing, in_shares;
    size_t nbytes; /* of one row */
    size_t offset, piece;
    int phase, published, seen, checked, disagreed;
    /* Rank 0 times the large moves. */
    CopyChoice *choice;
    double started;
} Collective;

typedef struct {
    CompiledChannel base;
    int rank, size, error_peer;
    int single_copy; /* is allowed, between all the ranks */
    size_t ring_bytes, block_bytes;
    RankArea *areas;
    pid_t *pids;
    End *ends; /* from each peer, then to each */
    FreeBlocks *free_blocks;
    int *busy, busy_count; /* the ends that have messages */
    size_t queued[2];      /* receives and sends */
    const char **sources;
    Addresses *addresses;
    char *bounce;
    uint64_t round, probe;
    Collective now;
    CopyChoice choices[OP_REDUCE + 1][SIZE_CLASSES];
} Channel;

size_t channel_nbytes(int size);
int channel_attach(Channel *channel, char *memory, int rank, int size);
void channel_withdraw(Channel *channel);
void channel_release(Channel *channel);
int channel_probe(Channel *channel, int peer, pid_t pid, char *address);
void let_siblings_copy(void);

void message_post(CompiledChannel *channel, Message *message);
int message_poll(void *message);
int message_has_come(CompiledChannel *channel, int peer);

void collective_start(CompiledChannel *channel, const CollectiveCall *call);
int collective_poll(void *channel);

#define LONG_BYTES 2048
void copy_long(char *to, const char *from, size_t nbytes, int past_cache);
void copy_lines(char *to, const char *from, size_t nbytes);
int copy_remote(Channel *channel, int peer, char *local, char *remote, size_t nbytes, int writing);

static inline void copy(char *to, const char *from, size_t nbytes) {
    if (nbytes < LONG_BYTES) memcpy(to, from, nbytes);
    else copy_long(to, from, nbytes, 0);
}

/* Part of a span, to shared memory or from it. */
static inline void copy_shared(char *shared, const Span *span, size_t offset, size_t nbytes,
                               int writing) {
    if (!nbytes) return;
    if (span->layout) {
        copy_strided(shared, span, offset, nbytes, writing);
        return;
    }
    char *to = writing ? shared : span->data + offset,
         *from = writing ? span->data + offset : shared;
    if (nbytes < LONG_BYTES) memcpy(to, from, nbytes);
    else copy_lines(to, from, nbytes);
}

static inline size_t whole_lines(size_t nbytes) { return (nbytes + 63) & ~(size_t)63; }

/* Takes cache lines back from their last reader now, so that the next call needn't wait. */
static inline void will_write(const void *start, size_t nbytes) {
    for (size_t at = 0; at < smaller(nbytes, LONG_BYTES); at += 64)
#ifdef __x86_64__
        __asm__ volatile("prefetchw %0" : : "m"(((const char *)start)[at]));
#else
        __builtin_prefetch((const char *)start + at, 1);
#endif
}

#endif
