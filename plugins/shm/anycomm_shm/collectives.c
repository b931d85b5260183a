/* Collectives, as rounds: every rank fills its slot, waits for all the others, and reads theirs.

   Two slots a rank are enough. One that starts round r + 2 has seen every rank show round r + 1,
   which each did only after reading round r. */
#include "channel.h"

#define SINGLE_COPY_BYTES (64 << 10)
#define SINGLE_COPY_STEP (16 << 20)
/* Past this many bytes read from all peers, it is quicker for each rank to reduce only a share. */
#define SHARE_BYTES (16 << 10)
#define STREAM_BYTES (8 << 20)

/* A result too large to stay in the cache is written past it, which saves reading it first. */
static void deliver(Channel *channel, char *out, const char *from, size_t nbytes) {
    if (channel->now.nbytes >= STREAM_BYTES && nbytes >= LONG_BYTES) copy_long(out, from, nbytes, 1);
    else copy(out, from, nbytes);
}

enum { FIRST, SECOND };

static Slot *slot_of(Channel *channel, int rank, uint64_t round) {
    return &channel->desks[rank].slots[round & 1];
}

static char *space(Slot *slot, size_t nbytes) {
    return nbytes <= CELL_BYTES ? slot->small : slot->large;
}

static int among(int who, int rank) { return who == EVERY_RANK || who == rank; }

/* Ranks start with different peers, so that they don't all read one at once. */
static int peer_at(Channel *channel, int step) {
    int peer = channel->rank + step;
    return peer < channel->size ? peer : peer - channel->size;
}

static size_t rows(Channel *channel) { return channel->now.stacked ? (size_t)channel->size : 1; }

/* Where `rank`'s row starts, when rows are `stride` apart. */
static size_t row_at(Collective *now, int rank, size_t stride) {
    return now->stacked ? (size_t)rank * stride : 0;
}

static char *out_from(Collective *now, int rank) {
    return now->out + (now->from == EVERY_RANK ? (size_t)rank * now->nbytes : 0) + now->offset;
}

static int in_one_copy(Channel *channel) {
    return channel->single_copy && channel->now.op == OP_MOVE &&
           channel->now.nbytes >= SINGLE_COPY_BYTES;
}

static int in_shares(Channel *channel) {
    return channel->now.op == OP_REDUCE &&
           channel->now.nbytes * (size_t)(channel->size - 1) > SHARE_BYTES;
}

/* The part of the current piece that `rank` reduces. */
static size_t share(Channel *channel, int rank, size_t *start) {
    size_t piece = channel->now.piece, size = (size_t)channel->size;
    size_t each = whole_lines((piece + size - 1) / size);
    *start = smaller((size_t)rank * each, piece);
    return smaller(each, piece - *start);
}

static void fill(Channel *channel, Slot *slot) {
    Collective *now = &channel->now;
    if (now->op == OP_BARRIER || now->phase == SECOND) return;
    size_t left = now->nbytes - now->offset;
    if (in_one_copy(channel)) {
        now->piece = smaller(left, SINGLE_COPY_STEP);
        slot->address = now->x;
        return;
    }
    now->piece = smaller(left, SLOT_BYTES / rows(channel) & ~(size_t)15);
    if (!among(now->from, channel->rank)) return;
    char *to = space(slot, now->piece * rows(channel));
    const char *x = now->x + now->offset;
    if (in_shares(channel)) {
        size_t start, own = share(channel, channel->rank, &start);
        copy(to, x, start);
        copy(to + start + own, x + start + own, now->piece - start - own);
    } else if (now->stacked) {
        for (int step = 1; step < channel->size; step++) {
            size_t peer = (size_t)peer_at(channel, step);
            copy(to + peer * now->piece, x + peer * now->nbytes, now->piece);
        }
    } else {
        copy(to, x, now->piece);
    }
}

/* Done while the others are still filling their slots. */
static void copy_own(Channel *channel) {
    Collective *now = &channel->now;
    int rank = channel->rank;
    if (now->op != OP_MOVE || now->phase == SECOND) return;
    if (!among(now->from, rank) || !among(now->to, rank)) return;
    const char *x = now->x + row_at(now, rank, now->nbytes) + now->offset;
    if (out_from(now, rank) != x) deliver(channel, out_from(now, rank), x, now->piece);
}

static void read_rows(Channel *channel) {
    Collective *now = &channel->now;
    for (int step = 1; step < channel->size && !channel->error; step++) {
        int peer = peer_at(channel, step);
        if (!among(now->from, peer)) continue;
        Slot *slot = slot_of(channel, peer, channel->round);
        if (in_one_copy(channel)) {
            char *x = (char *)slot->address + row_at(now, channel->rank, now->nbytes) + now->offset;
            copy_remote(channel, peer, out_from(now, peer), x, now->piece, 0);
        } else {
            char *piece = space(slot, now->piece * rows(channel));
            deliver(channel, out_from(now, peer), piece + row_at(now, channel->rank, now->piece), now->piece);
        }
    }
}

/* Reduces straight out of the peers' slots, in rank order, so every rank gets the same bits. */
static void reduce_slots(Channel *channel, char *out, const char *own, size_t start, size_t nbytes) {
    Collective *now = &channel->now;
    for (int rank = 0; rank < channel->size; rank++) {
        Slot *slot = slot_of(channel, rank, channel->round);
        channel->sources[rank] = space(slot, now->piece * rows(channel)) + start;
    }
    channel->sources[channel->rank] = own;
    reduce(out, channel->sources, channel->size, nbytes, now->dtype, now->reduction);
}

static void read_shares(Channel *channel) {
    Collective *now = &channel->now;
    for (int step = 0; step < channel->size; step++) {
        int peer = peer_at(channel, step);
        size_t start, nbytes = share(channel, peer, &start);
        char *reduced = slot_of(channel, peer, channel->round)->large + start;
        deliver(channel, now->out + now->offset + start, reduced, nbytes);
    }
}

static void drain(Channel *channel) {
    Collective *now = &channel->now;
    int rank = channel->rank, receives = among(now->to, rank);
    if (in_shares(channel)) {
        if (now->phase == FIRST) {
            size_t start, nbytes = share(channel, rank, &start);
            char *next = slot_of(channel, rank, channel->round + 1)->large + start;
            reduce_slots(channel, next, now->x + now->offset + start, start, nbytes);
            now->phase = SECOND;
            return;
        }
        if (receives) read_shares(channel);
        now->phase = FIRST;
    } else if (now->op == OP_BARRIER || now->phase == SECOND) {
        now->finished = 1;
        return;
    } else if (receives && now->op == OP_MOVE) {
        read_rows(channel);
    } else if (receives) {
        const char *own = now->x + row_at(now, rank, now->nbytes) + now->offset;
        reduce_slots(channel, now->out + now->offset, own, row_at(now, rank, now->piece), now->piece);
    }
    now->offset += now->piece;
    if (now->offset < now->nbytes) return;
    /* After single copies, a last round tells each rank that its memory has been read. */
    if (in_one_copy(channel)) now->phase = SECOND;
    else now->finished = 1;
}

int collective_poll(void *subject) {
    Channel *channel = subject;
    Collective *now = &channel->now;
    int state = POLL_IDLE;
    if (now->finished || channel->error) return POLL_DONE;
    if (!now->shown) {
        Slot *slot = slot_of(channel, channel->rank, ++channel->round);
        fill(channel, slot);
        atomic_store_explicit(&slot->round, channel->round, memory_order_release);
        copy_own(channel);
        now->shown = now->seen = 1;
        state = POLL_MOVED;
    }
    for (; now->seen < channel->size; now->seen++) {
        Slot *slot = slot_of(channel, peer_at(channel, now->seen), channel->round);
        if (atomic_load_explicit(&slot->round, memory_order_acquire) != channel->round) return state;
    }
    bell_ring(channel->bell);
    drain(channel);
    now->shown = 0;
    if (now->finished) {
        Slot *next = slot_of(channel, channel->rank, channel->round + 1);
        will_write(next, 1);
        if (now->nbytes > CELL_BYTES) will_write(next->large, now->nbytes);
    }
    return now->finished || channel->error ? POLL_DONE : POLL_MOVED;
}
