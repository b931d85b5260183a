/* Random messages and collectives between forked ranks, checked byte for byte.
   Usage: stress RANKS ROUNDS SINGLE_COPY */
#include <assert.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include "channel.h"

enum { UINT8 = 4, MESSAGES = 3 };

static Channel channel;
static uint64_t seed = 1; /* every rank draws the same numbers */
static size_t unfinished;

static size_t draw(size_t below) {
    seed = seed * 6364136223846793005u + 1442695040888963407u;
    return (size_t)(seed >> 33) % below;
}

/* Mostly small, and often beside a power of two, where the protocols change. */
static size_t draw_size(void) {
    size_t scale = (size_t)1 << (draw(16) ? draw(17) : draw(22));
    return draw(2) ? scale + draw(3) - (scale > 1) : 1 + draw(scale);
}

static uint8_t byte_of(int rank, size_t at, size_t salt) {
    return (uint8_t)(at * 7 + (at >> 8) + (at >> 16) + (size_t)rank * 31 + salt);
}

/* Exactly as long as it needs to be, so that the sanitizer sees a byte too many. */
static char *filled(int rank, size_t nbytes, size_t salt) {
    char *data = malloc(nbytes);
    for (size_t at = 0; at < nbytes; at++) data[at] = (char)byte_of(rank, at, salt);
    return data;
}

static int messages_poll(void *unused) {
    (void)unused;
    int moved = messages_advance(&channel);
    return !unfinished || channel.error ? POLL_DONE : moved ? POLL_MOVED : POLL_IDLE;
}

/* One long wait, so that a lost wake-up fails. */
static void finish(WaitWord *wait_word, Poll poll) {
    double start = clock_now();
    assert(wait_on(wait_word, poll, &channel, 30, 0) && clock_now() - start < 29 && !channel.error);
}

static void shift(size_t salt) {
    Transfer transfers[MESSAGES][2];
    int rank = channel.rank, size = channel.size;
    for (int at = 0, step = 1; at < MESSAGES; at++) {
        size_t nbytes = draw_size();
        if (draw(2)) step = 1 + (int)draw((size_t)size - 1);
        for (int receiving = 0; receiving < 2; receiving++) {
            Transfer *transfer = &transfers[at][receiving];
            int peer = (rank + (receiving ? size - step : step)) % size;
            *transfer = (Transfer){.data = filled(rank, nbytes, salt + (size_t)at), .nbytes = nbytes,
                                   .peer = peer, .unfinished = &unfinished};
            if (!message_try(&channel, receiving, peer, transfer->data, nbytes))
                message_queue(&channel, receiving, transfer);
        }
    }
    finish(own_wait_word(&channel), messages_poll);
    for (int at = 0; at < MESSAGES; at++) {
        Transfer *got = &transfers[at][1];
        for (size_t i = 0; i < got->nbytes; i++)
            assert((uint8_t)got->data[i] == byte_of(got->peer, i, salt + (size_t)at));
        free(transfers[at][0].data);
        free(got->data);
    }
}

static void collective(size_t salt) {
    int rank = channel.rank, size = channel.size, root = (int)draw((size_t)size), all = EVERY_RANK;
    const Collective kinds[] = {
        {OP_BARRIER, all, all, 0}, {OP_MOVE, all, all, 0},    {OP_MOVE, all, all, 1},
        {OP_MOVE, root, all, 0},   {OP_MOVE, all, root, 0},   {OP_MOVE, root, all, 1},
        {OP_REDUCE, all, all, 0},  {OP_REDUCE, all, root, 0}, {OP_REDUCE_SCATTER, all, all, 1},
    };
    Collective now = kinds[draw(sizeof kinds / sizeof *kinds)];
    size_t row = now.nbytes = draw_size(), own = now.stacked ? (size_t)rank * row : 0;
    size_t out_rows = now.op == OP_MOVE && now.from == all ? (size_t)size : 1;
    char *x = filled(rank, row * (now.stacked ? (size_t)size : 1), salt);
    char *out = malloc(row * out_rows);
    int in_place = draw(2) && now.op >= OP_REDUCE;
    now.x = x, now.out = in_place ? x + own : out, now.dtype = UINT8, now.reduction = SUM;
    channel.now = now;
    finish(channel.wait_word, collective_poll);
    int receives = now.op != OP_BARRIER && (now.to == all || now.to == rank);
    for (size_t at = 0; receives && at < row * out_rows; at++) {
        uint8_t expected = 0;
        if (now.op == OP_MOVE)
            expected = byte_of(now.from == all ? (int)(at / row) : root, own + at % row, salt);
        else
            for (int peer = 0; peer < size; peer++) expected += byte_of(peer, own + at, salt);
        assert((uint8_t)now.out[at] == expected);
    }
    free(x);
    free(out);
}

/* Every kernel, at lengths around its vector and block widths. */
static void kernels(void) {
    for (int dtype = 0; dtype < 12; dtype++)
        for (int how = SUM; how <= (dtype < 8 ? MAX : AVG); how++) {
            size_t nbytes = (1 + draw(5000)) * dtype_size(dtype);
            char *data[3] = {filled(0, nbytes, 0), filled(1, nbytes, 99), filled(2, nbytes, 200)};
            reduce(data[draw(3)], (const char **)data, 3, nbytes, dtype, how);
            for (int at = 0; at < 3; at++) free(data[at]);
        }
}

int main(int argc, char **argv) {
    assert(argc == 4);
    int size = atoi(argv[1]), rank = 0, failed = 0, status;
    size_t nbytes = channel_nbytes(size);
    char *memory = mmap(NULL, nbytes + 4096, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    pid_t *pids = (pid_t *)(memory + nbytes);
    for (int child = 1; child < size && !rank; child++)
        if (fork() == 0) rank = child;
    pids[rank] = getpid();
    let_siblings_copy();
    assert(channel_attach(&channel, memory, rank, size));
    channel.now = (Collective){.op = OP_BARRIER};
    finish(channel.wait_word, collective_poll);
    memcpy(channel.pids, pids, (size_t)size * sizeof *pids);
    channel.single_copy = atoi(argv[3]);
    kernels();
    for (size_t round = 0; round < (size_t)atoi(argv[2]); round++) (draw(2) ? shift : collective)(round);
    channel_release(&channel);
    while (!rank && wait(&status) > 0) failed |= status;
    if (!rank && !failed) puts("every byte was right");
    return failed != 0;
}
