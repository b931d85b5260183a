/* Random messages and collectives between forked ranks, in random layouts, checked byte for byte.
   Usage: stress RANKS ROUNDS SINGLE_COPY */
#include <assert.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include "channel.h"
#include "reduce.h"

enum { MESSAGES = 3 };

static Channel channel;
static uint64_t shared_seed = 1, own_seed; /* every rank draws the same numbers from the first */

static size_t draw_from(uint64_t *seed, size_t below) {
    *seed = *seed * 6364136223846793005u + 1442695040888963407u;
    return (size_t)(*seed >> 33) % below;
}

static size_t draw(size_t below) { return draw_from(&shared_seed, below); }

/* Mostly small, and often beside a power of two, where the protocols change. */
static size_t draw_size(void) {
    size_t scale = (size_t)1 << (draw(12) ? draw(17) : 16 + draw(6));
    return draw(2) ? scale + draw(3) - (scale > 1) : 1 + draw(scale);
}

static uint8_t byte_of(int rank, size_t at, size_t salt) {
    return (uint8_t)(at * 7 + (at >> 8) + (at >> 16) + (size_t)rank * 31 + salt);
}

/* Rows of bytes. In a strided one there are gaps between the rows, and maybe between the bytes. */
typedef struct {
    Span span;
    Layout layout;
    int64_t shape[2], strides[2];
} Array;

static char *element(Array *array, size_t at) {
    size_t length = (size_t)array->shape[1];
    return array->span.data + (int64_t)(at / length) * array->strides[0] +
           (int64_t)(at % length) * array->strides[1];
}

/* Exactly as long as it needs to be, so that the sanitizer sees a byte too many. */
static void fill(Array *array, size_t rows, size_t length, int rank, size_t salt) {
    int strided = !draw_from(&own_seed, 5);
    int64_t step = strided ? 1 + (int64_t)draw_from(&own_seed, 2) : 1,
            pitch = (int64_t)length * step + 3 * strided;
    *array = (Array){.shape = {(int64_t)rows, (int64_t)length}, .strides = {pitch, step}};
    array->layout = (Layout){2, 1, array->shape, array->strides};
    char *data = malloc((rows - 1) * (size_t)pitch + (length - 1) * (size_t)step + 1);
    array->span = (Span){data, rows * length, strided ? &array->layout : NULL};
    for (size_t at = 0; at < rows * length; at++)
        *element(array, at) = (char)byte_of(rank, at, salt);
}

/* One long wait, so that a lost wake-up fails. */
static void finish(WaitWord *word, Poll poll, void *subject) {
    double start = clock_now();
    assert(wait_on(word, poll, subject, 30, 0) && clock_now() - start < 29 && !channel.base.error);
}

static void shift(size_t salt) {
    Message messages[MESSAGES][2];
    Array arrays[MESSAGES][2];
    int rank = channel.rank, size = channel.size;
    for (int at = 0, step = 1; at < MESSAGES; at++) {
        size_t nbytes = draw_size();
        if (draw(2)) step = 1 + (int)draw((size_t)size - 1);
        for (int sending = 0; sending < 2; sending++) {
            fill(&arrays[at][sending], 1, nbytes, rank, salt + (size_t)at);
            int peer = (rank + (sending ? step : size - step)) % size;
            messages[at][sending] = (Message){arrays[at][sending].span, salt, peer, sending};
            message_post(&channel.base, &messages[at][sending]);
        }
    }
    for (int at = 0; at < 2 * MESSAGES; at++)
        finish(channel.base.message_word, message_poll, &messages[at / 2][at % 2]);
    for (int at = 0; at < MESSAGES; at++) {
        assert(messages[at][0].finished && messages[at][1].finished);
        for (size_t i = 0; i < arrays[at][0].span.nbytes; i++)
            assert((uint8_t)*element(&arrays[at][0], i) ==
                   byte_of(messages[at][0].peer, i, salt + (size_t)at));
        free(arrays[at][0].span.data);
        free(arrays[at][1].span.data);
    }
}

static void run(CollectiveCall call) {
    collective_start(&channel.base, &call);
    finish(channel.base.collective_word, collective_poll, &channel);
}

static void collective(size_t salt) {
    int rank = channel.rank, size = channel.size, root = (int)draw((size_t)size), op = (int)draw(9);
    int stacked = op == OP_SCATTER || op == OP_ALL_TO_ALL || op == OP_REDUCE_SCATTER,
        reducing = op >= OP_ALL_REDUCE;
    int gathers = op == OP_ALL_GATHER || op == OP_GATHER || op == OP_ALL_TO_ALL;
    int reads = op != OP_BARRIER && (rank == root || (op != OP_BROADCAST && op != OP_SCATTER));
    int writes = op == OP_GATHER || op == OP_REDUCE ? rank == root
                 : op == OP_BROADCAST               ? rank != root
                                                    : op != OP_BARRIER;
    size_t row = draw_size(), own = stacked ? (size_t)rank * row : 0;
    Array x, apart;
    fill(&x, stacked ? (size_t)size : 1, row, rank, salt);
    fill(&apart, gathers ? (size_t)size : 1, row, 0, 99);
    Array *out = reducing && !stacked && draw_from(&own_seed, 2) ? &x : &apart;
    run((CollectiveCall){op, root, U8, SUM, salt, reads ? x.span : (Span){0},
                         writes ? out->span : (Span){0}});
    assert(!channel.base.differs);
    for (size_t at = 0; writes && at < out->span.nbytes; at++) {
        uint8_t expected =
            reducing ? 0 : byte_of(gathers ? (int)(at / row) : root, own + at % row, salt);
        for (int peer = 0; reducing && peer < size; peer++)
            expected += byte_of(peer, own + at, salt);
        assert((uint8_t)*element(out, at) == expected);
    }
    free(x.span.data);
    free(apart.span.data);
}

/* Every rank sees that the last one's signature differs, and none writes its result. */
static void mismatch(void) {
    char x[64] = {1}, out[64 * 8] = {0};
    run((CollectiveCall){OP_ALL_GATHER,
                         -1,
                         U8,
                         SUM,
                         channel.rank == channel.size - 1,
                         {x, 64},
                         {out, 64 * (size_t)channel.size}});
    assert(channel.base.differs && !memchr(out, 1, sizeof out));
}

/* Every kernel, at lengths around its vector and block widths. */
static void kernels(void) {
    for (int dtype = I8; dtype <= F64; dtype++)
        for (int how = SUM; how <= (dtype < F16 ? MAX : AVG); how++) {
            size_t nbytes = (1 + draw(5000)) * dtype_size(dtype);
            char *data[3];
            for (int at = 0; at < 3; at++) data[at] = memset(malloc(nbytes), 77 * at + how, nbytes);
            reduce(data[draw(3)], (const char **)data, 2 + (int)draw(2), nbytes, dtype, how);
            for (int at = 0; at < 3; at++) free(data[at]);
        }
}

int main(int argc, char **argv) {
    assert(argc == 4);
    int size = atoi(argv[1]), rank = 0, failed = 0, status;
    size_t nbytes = channel_nbytes(size);
    char *memory =
        mmap(NULL, nbytes + 4096, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    pid_t *pids = (pid_t *)(memory + nbytes);
    for (int child = 1; child < size && !rank; child++)
        if (fork() == 0) rank = child;
    pids[rank] = getpid();
    own_seed = 100 + (uint64_t)rank;
    let_siblings_copy();
    assert(channel_attach(&channel, memory, rank, size));
    run((CollectiveCall){OP_BARRIER});
    memcpy(channel.pids, pids, (size_t)size * sizeof *pids);
    channel.single_copy = atoi(argv[3]);
    kernels();
    for (size_t round = 0; round < (size_t)atoi(argv[2]); round++)
        (draw(2) ? shift : collective)(round);
    mismatch();
    channel_release(&channel);
    while (!rank && wait(&status) > 0) failed |= status;
    if (!rank && !failed) puts("every byte was right");
    return failed != 0;
}
