/* One channel's shared memory, and the state machines that move data through it. */
#ifndef ANYCOMM_CHANNEL_H
#define ANYCOMM_CHANNEL_H

#include <stddef.h>
#include <string.h>
#include <sys/types.h>

#include "wait.h"

#define CELLS 64
#define CELL_BYTES 48
#define SLOT_BYTES (512 << 10)
#define PIECE_BYTES (32 << 10) /* the most of a message that one cell announces */
#define BLOCKS 4 /* that each of two ranks starts with */

/* One piece of a message. A small one shares the cache line of its flag. */
typedef struct {
    _Alignas(64) _Atomic uint32_t number; /* counts from 1 */
    uint32_t nbytes;                      /* 0 if the receiver is to copy from `address` */
    uint64_t total;
    union {
        char data[CELL_BYTES];
        char *address;
        int block; /* that holds a larger piece, or -1 for the ring */
    };
} Cell;

/* From one rank to another. A ring and some blocks follow it, for pieces too large for their cell. */
typedef struct {
    Cell cells[CELLS];
    APART _Atomic uint32_t cells_read;
    _Atomic uint64_t bytes_read;
    /* A single-copy message, of which both ends claim pieces. */
    APART _Atomic uint32_t granted;
    char *destination;
    size_t piece;
    _Atomic uint64_t claimed, copied;
} Pipe;

/* What a rank shows the others in one round of a collective. */
typedef struct {
    APART _Atomic uint64_t round;
    const char *address;
    char small[CELL_BYTES];
    APART char large[SLOT_BYTES];
} Slot;

typedef struct {
    WaitWord wait_word;
    Slot slots[2];
} Desk;

typedef struct Transfer {
    struct Transfer *next;
    char *data;
    size_t nbytes, moved;
    size_t *unfinished; /* its batch's count */
    int peer, announced;
} Transfer;

/* This process's side of one pipe. */
typedef struct {
    Transfer *first, *last;
    uint32_t cells, cells_read;
    uint64_t bytes, bytes_read;
} End;

/* The blocks that this rank may write in for one peer, the most recently read last. */
typedef struct {
    int count, blocks[2 * BLOCKS];
} Hand;

enum { OP_BARRIER, OP_MOVE, OP_REDUCE, OP_REDUCE_SCATTER };
enum { SUM, PROD, MIN, MAX, AVG };
#define EVERY_RANK (-1)

typedef struct {
    int op, from, to; /* a rank or EVERY_RANK */
    int stacked;      /* `x` has a row for each rank */
    int dtype, reduction;
    const char *x;
    char *out;
    size_t nbytes; /* of one row */
    size_t offset, piece;
    int phase, shown, seen, finished;
} Collective;

typedef struct {
    int rank, size, single_copy;
    int error, error_peer; /* an errno value; the channel is then dead */
    size_t ring_bytes, block_bytes, pipe_bytes;
    WaitWord *wait_word; /* rung for collectives */
    Desk *desks;
    char *pipes;
    pid_t *pids;
    End *ends; /* to each peer, then from each */
    Hand *hands;
    int *busy, busy_count;
    size_t queued[2]; /* sends and receives */
    const char **sources;
    char *bounce;
    uint64_t round, probe;
    Collective now;
} Channel;

size_t channel_nbytes(int size);
int channel_attach(Channel *channel, char *memory, int rank, int size);
void channel_release(Channel *channel);
int channel_probe(Channel *channel, int peer, pid_t pid, char *address);
void let_siblings_copy(void);

#define LONG_BYTES 2048
void copy_long(char *to, const char *from, size_t nbytes, int past_cache);
void copy_shared(char *to, const char *from, size_t nbytes);
int copy_remote(Channel *channel, int peer, char *local, char *remote, size_t nbytes, int writing);

static inline void copy(char *to, const char *from, size_t nbytes) {
    if (nbytes < LONG_BYTES) memcpy(to, from, nbytes);
    else copy_long(to, from, nbytes, 0);
}

int message_try(Channel *channel, int receiving, int peer, char *data, size_t nbytes);
void message_queue(Channel *channel, int receiving, Transfer *transfer);
int messages_advance(Channel *channel);

int collective_poll(void *channel);

size_t dtype_size(int dtype);
void reduce(char *out, const char **sources, int count, size_t nbytes, int dtype, int reduction);

static inline size_t smaller(size_t a, size_t b) { return a < b ? a : b; }

/* Takes cache lines back from their last reader now, so that the next call needn't wait for them. */
static inline void will_write(const void *start, size_t nbytes) {
    for (size_t at = 0; at < smaller(nbytes, LONG_BYTES); at += 64)
#ifdef __x86_64__
        __asm__ volatile("prefetchw %0" : : "m"(((const char *)start)[at]));
#else
        __builtin_prefetch((const char *)start + at, 1);
#endif
}

/* Whether two copies through traded memory are known to be quicker than process_vm_readv. */
static inline int trading_beats_one_copy(void) {
#ifdef __x86_64__
    return __builtin_cpu_is("amd");
#else
    return 0;
#endif
}

static inline size_t whole_lines(size_t nbytes) { return (nbytes + 63) & ~(size_t)63; }
static inline WaitWord *own_wait_word(Channel *channel) { return &channel->desks[channel->rank].wait_word; }

#endif
