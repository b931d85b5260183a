/* Collectives, as rounds: every rank fills its slot, waits for all the others, and reads theirs.

   Two slots a rank are enough. One that starts round r + 2 has seen every rank show round r + 1,
   which each did only after reading round r. For the same reason a rank may then write in any
   part of round r's slots, and it takes a part that it read: those lines are in its own cache,
   and fetching them back from a distant reader would make a round several times slower. */
#include "channel.h"

#define SINGLE_COPY_BYTES (64 << 10)
#define SINGLE_COPY_STEP (16 << 20)
/* Past this many bytes read from all peers, it is quicker for each rank to reduce only a share. */
#define SHARE_BYTES (16 << 10)
#define TRADE_BYTES (2 << 20)
#define PAIR_BYTES (256 << 10) /* two ranks' rounds are small enough to stay in their own caches */
#define STREAM_BYTES (8 << 20)

/* A result too large to stay in the cache is written past it, which saves reading it first. */
static void deliver(Channel *channel, char *out, const char *from, size_t nbytes) {
    if (channel->now.nbytes >= STREAM_BYTES && nbytes >= LONG_BYTES) copy_long(out, from, nbytes, 1);
    else copy_shared(out, from, nbytes);
}

enum { FIRST, SECOND };

static Slot *slot_of(Channel *channel, int rank, uint64_t round) {
    return &channel->desks[rank].slots[round & 1];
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

/* Where `rank` leaves what all are to read. Neighbours trade places on every other use of a slot. */
static char *notice(Channel *channel, int rank, uint64_t round) {
    int place = rank ^ (int)(round >> 1 & 1);
    return slot_of(channel, place < channel->size ? place : rank, round)->large;
}

/* Where one rank leaves this round's `nbytes` for another. The two trade places likewise. */
static char *letter(Channel *channel, int from, int to, size_t nbytes) {
    int traded = channel->round >> 1 & 1;
    return slot_of(channel, traded ? to : from, channel->round)->large + (size_t)(traded ? from : to) * nbytes;
}

static char *out_from(Collective *now, int rank) {
    return now->out + (now->from == EVERY_RANK ? (size_t)rank * now->nbytes : 0) + now->offset;
}

static int in_one_copy(Channel *channel) {
    Collective *now = &channel->now;
    if (!channel->single_copy || now->op != OP_MOVE || now->nbytes < SINGLE_COPY_BYTES) return 0;
    int trade = channel->size == 2 && now->from == EVERY_RANK && now->to == EVERY_RANK;
    return !(trade && now->nbytes < TRADE_BYTES && trading_beats_one_copy());
}

static int in_shares(Channel *channel) {
    return channel->now.op == OP_REDUCE &&
           channel->now.nbytes * (size_t)(channel->size - 1) > SHARE_BYTES;
}

static size_t whole_share(Channel *channel) {
    size_t size = (size_t)channel->size;
    return whole_lines((channel->now.piece + size - 1) / size);
}

/* The part of the current piece that `rank` reduces. */
static size_t share(Channel *channel, int rank, size_t *start) {
    size_t piece = channel->now.piece, each = whole_share(channel);
    *start = smaller((size_t)rank * each, piece);
    return smaller(each, piece - *start);
}

/* Where the current piece passes from one rank to another. */
static char *passage(Channel *channel, int from, int to) {
    Collective *now = &channel->now;
    if (in_shares(channel)) return letter(channel, from, to, whole_share(channel));
    if (now->piece * rows(channel) <= CELL_BYTES)
        return slot_of(channel, from, channel->round)->small + row_at(now, to, now->piece);
    return now->stacked ? letter(channel, from, to, now->piece) : notice(channel, from, channel->round);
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
    size_t size = (size_t)channel->size, room = size == 2 ? PAIR_BYTES : SLOT_BYTES;
    size_t each = room / size & ~(size_t)63;
    now->piece = smaller(left, now->stacked ? each : each * size);
    if (!among(now->from, channel->rank)) return;
    const char *x = now->x + now->offset;
    int readers = in_shares(channel) || now->stacked ? channel->size - 1 : 1;
    for (int step = 1; step <= readers; step++) {
        int peer = peer_at(channel, step);
        size_t start = row_at(now, peer, now->nbytes);
        size_t nbytes = in_shares(channel) ? share(channel, peer, &start) : now->piece;
        copy_shared(passage(channel, channel->rank, peer), x + start, nbytes);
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
            deliver(channel, out_from(now, peer), passage(channel, peer, channel->rank), now->piece);
        }
    }
}

/* Reduces straight out of the peers' slots, in rank order, so every rank gets the same bits. */
static void reduce_slots(Channel *channel, char *out, const char *own, size_t nbytes) {
    Collective *now = &channel->now;
    for (int from = 0; from < channel->size; from++)
        channel->sources[from] = passage(channel, from, channel->rank);
    channel->sources[channel->rank] = own;
    reduce(out, channel->sources, channel->size, nbytes, now->dtype, now->reduction);
}

static void read_shares(Channel *channel) {
    Collective *now = &channel->now;
    for (int step = 0; step < channel->size; step++) {
        int peer = peer_at(channel, step);
        size_t start, nbytes = share(channel, peer, &start);
        deliver(channel, now->out + now->offset + start, notice(channel, peer, channel->round), nbytes);
    }
}

static void drain(Channel *channel) {
    Collective *now = &channel->now;
    int rank = channel->rank, receives = among(now->to, rank);
    if (in_shares(channel)) {
        if (now->phase == FIRST) {
            size_t start, nbytes = share(channel, rank, &start);
            reduce_slots(channel, notice(channel, rank, channel->round + 1), now->x + now->offset + start, nbytes);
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
        reduce_slots(channel, now->out + now->offset, own, now->piece);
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
    wake_sleepers(channel->wait_word);
    drain(channel);
    now->shown = 0;
    if (now->finished) {
        will_write(slot_of(channel, channel->rank, channel->round + 1), 1);
        if (now->nbytes > CELL_BYTES && !now->stacked)
            will_write(notice(channel, channel->rank, channel->round + 1), now->nbytes);
    }
    return now->finished || channel->error ? POLL_DONE : POLL_MOVED;
}
