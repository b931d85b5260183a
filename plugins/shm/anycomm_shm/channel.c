/* The layout of a channel. */
#include "channel.h"

#include <stdlib.h>
#include <sys/prctl.h>

#define PROBE 0x616e79636f6d6d21

/* Each rank's rings take about 4 MiB in all, and its blocks as much at most. Only used pages count. */
static size_t ring_bytes(int size) {
    size_t nbytes = 256 << 10;
    while (nbytes > (16 << 10) && nbytes * (size_t)size > (4 << 20)) nbytes /= 2;
    return nbytes;
}

static size_t block_bytes(int size) { return smaller(PIECE_BYTES, ring_bytes(size) / 4); }

static size_t pipe_bytes(int size) {
    return sizeof(Pipe) + ring_bytes(size) + BLOCKS * block_bytes(size);
}

size_t channel_nbytes(int size) {
    size_t ranks = (size_t)size;
    return sizeof(WaitWord) + ranks * sizeof(Desk) + ranks * ranks * pipe_bytes(size);
}

int channel_attach(Channel *channel, char *memory, int rank, int size) {
    size_t ranks = (size_t)size;
    *channel = (Channel){.rank = rank, .size = size, .probe = PROBE};
    channel->ring_bytes = ring_bytes(size);
    channel->block_bytes = block_bytes(size);
    channel->pipe_bytes = pipe_bytes(size);
    channel->wait_word = (WaitWord *)memory;
    channel->desks = (Desk *)(channel->wait_word + 1);
    channel->pipes = (char *)(channel->desks + size);
    channel->pids = calloc(ranks, sizeof(pid_t));
    channel->ends = calloc(2 * ranks, sizeof(End));
    channel->busy = calloc(2 * ranks, sizeof(int));
    channel->sources = calloc(ranks, sizeof(char *));
    channel->hands = calloc(ranks, sizeof(Hand));
    for (int peer = 0; channel->hands && peer < size; peer++)
        for (Hand *hand = &channel->hands[peer]; hand->count < BLOCKS; hand->count++)
            hand->blocks[hand->count] = hand->count + BLOCKS * (rank > peer);
    return channel->pids && channel->ends && channel->busy && channel->sources && channel->hands;
}

void channel_release(Channel *channel) {
    free(channel->pids);
    free(channel->ends);
    free(channel->hands);
    free(channel->busy);
    free(channel->sources);
    free(channel->bounce);
    *channel = (Channel){.error = EBADF};
}

int channel_probe(Channel *channel, int peer, pid_t pid, char *address) {
    uint64_t word = 0;
    channel->pids[peer] = pid;
    int allowed = copy_remote(channel, peer, (char *)&word, address, sizeof word, 0) &&
                  word == PROBE && copy_remote(channel, peer, (char *)&word, address, sizeof word, 1);
    channel->error = 0;
    return allowed;
}

/* Under Yama only ancestors may read a process; this admits the launcher's other children too. */
void let_siblings_copy(void) {
    if (getppid() > 1) prctl(PR_SET_PTRACER, getppid(), 0, 0, 0);
}
