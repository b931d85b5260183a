/* The layout of a channel. */
#include "channel.h"

#include <stdlib.h>
#include <sys/prctl.h>

#define PROBE 0x616e79636f6d6d21

/* Each rank's rings take about 4 MiB, and its blocks as much at most. Only used pages count. */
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
    return sizeof(WaitWord) + ranks * sizeof(RankArea) + ranks * ranks * pipe_bytes(size);
}

int channel_attach(Channel *channel, char *memory, int rank, int size) {
    size_t ranks = (size_t)size;
    RankArea *areas = (RankArea *)(memory + sizeof(WaitWord));
    *channel = (Channel){
        .base = {.start_collective = collective_start,
                 .poll_collective = collective_poll,
                 .post = message_post,
                 .poll_message = message_poll,
                 .has_message = message_has_come,
                 .collective_word = (WaitWord *)memory,
                 .message_word = &areas[rank].messages},
        .rank = rank,
        .size = size,
        .probe = PROBE,
        .areas = areas,
        .ring_bytes = ring_bytes(size),
        .block_bytes = block_bytes(size),
        .pids = calloc(ranks, sizeof(pid_t)),
        .ends = calloc(2 * ranks, sizeof(End)),
        .free_blocks = calloc(ranks, sizeof(FreeBlocks)),
        .busy = calloc(2 * ranks, sizeof(int)),
        .sources = calloc(ranks, sizeof(char *)),
        .addresses = calloc(ranks, sizeof(Addresses)),
    };
    if (!(channel->pids && channel->ends && channel->free_blocks && channel->busy &&
          channel->sources && channel->addresses))
        return 0;
    char *pipes = (char *)(areas + size);
    for (size_t peer = 0, own = (size_t)rank; peer < ranks; peer++) {
        channel->ends[peer].pipe = (Pipe *)(pipes + (peer * ranks + own) * pipe_bytes(size));
        channel->ends[ranks + peer].pipe =
            (Pipe *)(pipes + (own * ranks + peer) * pipe_bytes(size));
        for (FreeBlocks *each = &channel->free_blocks[peer]; each->count < BLOCKS; each->count++)
            each->blocks[each->count] = each->count + BLOCKS * (own > peer);
    }
    return 1;
}

void channel_release(Channel *channel) {
    free(channel->pids);
    free(channel->ends);
    free(channel->free_blocks);
    free(channel->busy);
    free(channel->sources);
    free(channel->addresses);
    free(channel->bounce);
    *channel = (Channel){.base.error = EBADF};
}

int channel_probe(Channel *channel, int peer, pid_t pid, char *address) {
    uint64_t word = 0;
    channel->pids[peer] = pid;
    int allowed = copy_remote(channel, peer, (char *)&word, address, sizeof word, 0) &&
                  word == PROBE &&
                  copy_remote(channel, peer, (char *)&word, address, sizeof word, 1);
    channel->base.error = 0;
    return allowed;
}

/* Under Yama only ancestors may read a process; this admits the launcher's other children too. */
void let_siblings_copy(void) {
    if (getppid() > 1) prctl(PR_SET_PTRACER, getppid(), 0, 0, 0);
}
