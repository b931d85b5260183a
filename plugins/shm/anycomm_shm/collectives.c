/* Collectives, as rounds: every rank fills its slot, waits for all the others, and reads theirs.

   Each slot carries its call's signature, and no result is written before a round has shown that
   all agree.

   Two slots a rank are enough. One that starts round r + 2 has seen every rank publish round r + 1,
   which each did only after reading round r. For the same reason a rank may then write in any
   part of round r's slots, and it takes a part that it read: those lines are in its own cache,
   and fetching them back from a distant reader would make a round several times slower. */
#include "channel.h"
#include "reduce.h"

#define SINGLE_COPY_STEP (16 << 20)
#define CLAIM_BYTES (512 << 10)
#define ROUND_BYTES (128 << 10) /* for each rank: few enough to stay in its own cache */
#define PIPELINE_BYTES (32 << 10)
/* Past this many bytes read from all peers, it is quicker for each rank to reduce only a share. */
#define SHARE_BYTES (16 << 10)
#define STREAM_BYTES (8 << 20)

enum {
    PIECE,      /* a piece of the inputs passes through the slots */
    SHARES,     /* each rank's reduced share of that piece does */
    ADDRESSES,  /* the ranks say where their arrays are */
    COPYING,    /* they copy straight between those, with no round */
    LAST_ROUND, /* nothing moves: a barrier, or the news that a rank's arrays are free again */
    FINISHED,
};

static Slot *slot_of(Channel *channel, int rank, uint64_t round) {
    return &channel->areas[rank].slots[round & 1];
}

static int among(int who, int rank) { return who == EVERY_RANK || who == rank; }

/* Ranks start with different peers, so that they don't all read one at once. */
static int peer_at(Channel *channel, int step) {
    int peer = channel->rank + step;
    return peer < channel->size ? peer : peer - channel->size;
}

/* Where in an input the part for `rank` starts, and where in a result the part from `rank` does. */
static size_t input_at(Collective *now, int rank) {
    return now->stacked ? (size_t)rank * now->nbytes : 0;
}
static size_t result_at(Collective *now, int rank) {
    return now->from == EVERY_RANK && !now->reducing ? (size_t)rank * now->nbytes : 0;
}

/* Where `rank` leaves what all are to read. Neighbours swap places on every other use of a slot. */
static char *common_area(Channel *channel, int rank, uint64_t round) {
    int place = rank ^ (int)(round >> 1 & 1);
    return slot_of(channel, place < channel->size ? place : rank, round)->large;
}

/* Where one rank leaves this round's `nbytes` for another. The two swap places likewise. */
static char *pair_area(Channel *channel, int from, int to, size_t nbytes) {
    int swapped = channel->round >> 1 & 1;
    return slot_of(channel, swapped ? to : from, channel->round)->large +
           (size_t)(swapped ? from : to) * nbytes;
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
static char *transfer_area(Channel *channel, int from, int to) {
    Collective *now = &channel->now;
    if (now->in_shares) return pair_area(channel, from, to, whole_share(channel));
    if (!now->stacked)
        return now->piece <= CELL_BYTES ? slot_of(channel, from, channel->round)->small
                                        : common_area(channel, from, channel->round);
    /* A rank has no row for itself there. */
    if (now->piece * (size_t)(channel->size - 1) <= CELL_BYTES)
        return slot_of(channel, from, channel->round)->small +
               (size_t)(to - (to > from)) * now->piece;
    return pair_area(channel, from, to, now->piece);
}

/* A result too large to stay in the cache is written past it, which saves reading it first. */
static void deliver(Collective *now, size_t offset, char *from, size_t nbytes) {
    Span *out = &now->call.out;
    if (now->nbytes >= STREAM_BYTES && nbytes >= LONG_BYTES && !out->layout)
        copy_long(out->data + offset, from, nbytes, 1);
    else copy_shared(from, out, offset, nbytes, 0);
}

static size_t next_piece(Channel *channel) {
    Collective *now = &channel->now;
    size_t left = now->nbytes - now->offset, size = (size_t)channel->size;
    if (left <= 64 || (left <= PIPELINE_BYTES && left * size <= SLOT_BYTES)) return left;
    size_t each = smaller(ROUND_BYTES, SLOT_BYTES / size) & ~(size_t)63;
    size_t most = now->stacked ? each : each * size;
    /* Where data goes one way, several pieces let its writer and its reader work at once. */
    if (now->from != now->to)
        most = smaller(
            most, now->nbytes / 4 > PIPELINE_BYTES ? whole_lines(now->nbytes / 4) : PIPELINE_BYTES);
    return smaller(left, most);
}

static void fill(Channel *channel, Slot *slot) {
    Collective *now = &channel->now;
    Span *x = &now->call.x, *out = &now->call.out;
    int rank = channel->rank;
    if (now->phase == ADDRESSES) {
        int willing =
            !x->layout && !out->layout && (!now->choice || prefers_single_copy(now->choice));
        slot->addresses = (Addresses){x->data, out->data, willing, 0};
        if (now->call.op == OP_BROADCAST)
            atomic_store_explicit(&slot->claimed, 0, memory_order_relaxed);
    }
    if (now->phase != PIECE) return;
    now->piece = next_piece(channel);
    if (!among(now->from, rank) || (now->to == rank && !now->in_shares)) return;
    int readers = now->in_shares || now->stacked ? channel->size - 1 : 1;
    for (int step = 1; step <= readers; step++) {
        int peer = peer_at(channel, step);
        size_t start = input_at(now, peer),
               nbytes = now->in_shares ? share(channel, peer, &start) : now->piece;
        copy_shared(transfer_area(channel, rank, peer), x, now->offset + start, nbytes, 1);
    }
}

static char *row_of(const Span *rows, int rank, int size) {
    const Layout *layout = rows->layout;
    return rows->data + rank * (layout ? layout->shape[0] / size * layout->strides[0]
                                       : (int64_t)rows->nbytes / size);
}

/* What goes from this rank to itself. It is copied while the others fill their slots. */
static void copy_own(Channel *channel) {
    Collective *now = &channel->now;
    Span *x = &now->call.x, *out = &now->call.out;
    int rank = channel->rank;
    if (now->phase == SHARES && among(now->to, rank)) {
        size_t start, nbytes = share(channel, rank, &start);
        deliver(now, now->offset + start, common_area(channel, rank, channel->round), nbytes);
    }
    if (now->reducing || !x->nbytes || !out->nbytes ||
        (now->phase != PIECE && now->phase != COPYING))
        return;
    size_t from = input_at(now, rank) + now->offset, to = result_at(now, rank) + now->offset;
    if (now->call.op == OP_ALL_GATHER && x->data == row_of(out, rank, channel->size))
        return; /* in place */
    if (x->layout) copy_spans(out, to, x, from, now->piece);
    else deliver(now, to, x->data + from, now->piece);
}

/* Reduces straight out of the peers' slots, in rank order, so every rank gets the same bits. */
static void reduce_slots(Channel *channel, const Span *out, size_t to, size_t from, size_t nbytes) {
    CollectiveCall *call = &channel->now.call;
    _Alignas(64) char packed[8192];
    size_t step = call->x.layout || out->layout ? sizeof packed : nbytes;
    for (size_t at = 0; at < nbytes; at += step) {
        size_t length = smaller(step, nbytes - at);
        for (int peer = 0; peer < channel->size; peer++)
            if (peer != channel->rank)
                channel->sources[peer] = transfer_area(channel, peer, channel->rank) + at;
        if (call->x.layout) copy_strided(packed, &call->x, from + at, length, 1);
        channel->sources[channel->rank] = call->x.layout ? packed : call->x.data + from + at;
        char *result = out->layout ? packed : out->data + to + at;
        reduce(result, channel->sources, channel->size, length, call->dtype, call->reduction);
        if (out->layout) copy_strided(packed, out, to + at, length, 0);
    }
}

/* One step of a broadcast in single copies. A receiver takes pieces from the front and the root
   from the back, until they meet, so neither waits long for the other, whatever their speeds. */
static void broadcast_directly(Channel *channel) {
    Collective *now = &channel->now;
    size_t size = (size_t)channel->size, nbytes = now->nbytes;
    size_t each = smaller(whole_lines((nbytes + size - 1) / size), CLAIM_BYTES);
    size_t pieces = (nbytes + each - 1) / each;
    int is_root = channel->rank == now->from, copied = 0;
    for (int step = is_root; step < (is_root ? channel->size : 1); step++) {
        int receiver = peer_at(channel, step), peer = is_root ? receiver : now->from;
        if (atomic_fetch_add(&slot_of(channel, receiver, channel->round)->claimed, 1) >= pieces)
            continue;
        size_t taken = channel->addresses[receiver].taken++;
        size_t at = (is_root ? pieces - 1 - taken : taken) * each;
        char *from = channel->addresses[now->from].x + at;
        char *to = channel->addresses[receiver].out + at;
        copied |= copy_remote(channel, peer, is_root ? from : to, is_root ? to : from,
                              smaller(each, nbytes - at), is_root);
    }
    now->piece = copied ? 0 : nbytes;
}

/* One step of a reduce whose root fetches its peers' inputs, into its own slot, which is idle. */
static void reduce_directly(Channel *channel) {
    Collective *now = &channel->now;
    char *fetched = slot_of(channel, channel->rank, channel->round)->large;
    now->piece = now->nbytes - now->offset;
    if (now->to != channel->rank) return;
    now->piece =
        smaller(now->piece, smaller(ROUND_BYTES, SLOT_BYTES / (size_t)channel->size & ~(size_t)63));
    for (int peer = 0; peer < channel->size; peer++, fetched += now->piece) {
        char *input = channel->addresses[peer].x + now->offset;
        channel->sources[peer] = peer == channel->rank ? input : fetched;
        if (peer != channel->rank && !copy_remote(channel, peer, fetched, input, now->piece, 0))
            return;
    }
    reduce(now->call.out.data + now->offset, channel->sources, channel->size, now->piece,
           now->call.dtype, now->call.reduction);
}

/* One step of the single copies. */
static void copy_directly(Channel *channel) {
    Collective *now = &channel->now;
    int rank = channel->rank;
    int pushes = now->call.op == OP_GATHER; /* or its root would have all the work */
    size_t at = now->offset;
    now->piece = smaller(now->nbytes - at, SINGLE_COPY_STEP);
    for (int step = 1; step < channel->size && !channel->base.error; step++) {
        int peer = peer_at(channel, step);
        Addresses *theirs = &channel->addresses[peer];
        if (among(now->from, peer) && among(now->to, rank) && !pushes)
            copy_remote(channel, peer, now->call.out.data + result_at(now, peer) + at,
                        theirs->x + input_at(now, rank) + at, now->piece, 0);
        if (among(now->from, rank) && among(now->to, peer) && pushes)
            copy_remote(channel, peer, now->call.x.data + input_at(now, peer) + at,
                        theirs->out + result_at(now, rank) + at, now->piece, 1);
    }
    copy_own(channel);
}

/* Reads the round that every rank has published, and gives the next phase. */
static int drain(Channel *channel) {
    Collective *now = &channel->now;
    int rank = channel->rank, receives = among(now->to, rank), willing = 1;
    size_t start, nbytes;
    if (now->phase == LAST_ROUND) return FINISHED;
    if (now->phase == ADDRESSES) {
        for (int peer = 0; peer < channel->size; peer++) {
            channel->addresses[peer] = slot_of(channel, peer, channel->round)->addresses;
            willing &= channel->addresses[peer].willing;
        }
        /* A strided array leaves no choice, and its time would say nothing of the two ways. */
        if (willing != channel->addresses[0].willing || now->call.x.layout || now->call.out.layout)
            now->choice = NULL;
        if (now->choice) now->started = clock_now();
        return willing ? COPYING : PIECE;
    }
    if (now->phase == PIECE && now->in_shares) {
        Span area = {.data = common_area(channel, rank, channel->round + 1)};
        nbytes = share(channel, rank, &start);
        reduce_slots(channel, &area, 0, now->offset + start, nbytes);
        return SHARES;
    }
    if (receives && now->phase == PIECE && now->reducing) {
        reduce_slots(channel, &now->call.out, now->offset, input_at(now, rank) + now->offset,
                     now->piece);
    } else if (receives) {
        for (int step = 1; step < channel->size; step++) {
            int peer = peer_at(channel, step);
            if (now->phase == SHARES) {
                nbytes = share(channel, peer, &start);
                deliver(now, now->offset + start, common_area(channel, peer, channel->round),
                        nbytes);
            } else if (among(now->from, peer)) {
                deliver(now, result_at(now, peer) + now->offset, transfer_area(channel, peer, rank),
                        now->piece);
            }
        }
    }
    now->offset += now->piece;
    return now->offset < now->nbytes ? PIECE : FINISHED;
}

void collective_start(CompiledChannel *base, const CollectiveCall *call) {
    Channel *channel = (Channel *)base;
    Collective *now = &channel->now;
    int op = call->op, size = channel->size;
    now->call = *call;
    now->from = op == OP_BROADCAST || op == OP_SCATTER ? call->root : EVERY_RANK;
    now->to = op == OP_GATHER || op == OP_REDUCE ? call->root : EVERY_RANK;
    now->stacked = op == OP_SCATTER || op == OP_ALL_TO_ALL || op == OP_REDUCE_SCATTER;
    now->reducing = op >= OP_ALL_REDUCE;
    now->nbytes = op == OP_ALL_TO_ALL               ? call->x.nbytes / (size_t)size
                  : now->stacked || !call->x.nbytes ? call->out.nbytes
                                                    : call->x.nbytes;
    /* Shares take a root three passes over about all the data, in place of one for each peer. */
    now->in_shares = (op == OP_ALL_REDUCE || (op == OP_REDUCE && size - 1 > 2)) &&
                     now->nbytes * (size_t)(size - 1) > SHARE_BYTES;
    int may_copy_once = channel->single_copy && now->nbytes >= SINGLE_COPY_BYTES &&
                        (!now->reducing || (op == OP_REDUCE && !now->in_shares));
    now->choice =
        may_copy_once && channel->rank == 0 ? choice_for(channel->choices[op], now->nbytes) : NULL;
    now->phase = !now->nbytes ? LAST_ROUND : may_copy_once ? ADDRESSES : PIECE;
    now->offset = 0;
    now->published = now->checked = 0;
}

int collective_poll(void *subject) {
    Channel *channel = subject;
    Collective *now = &channel->now;
    int state = POLL_IDLE;
    if (now->phase == FINISHED || channel->base.error || channel->base.differs) return POLL_DONE;
    if (now->phase == COPYING) {
        if (now->call.op == OP_BROADCAST) broadcast_directly(channel);
        else (now->reducing ? reduce_directly : copy_directly)(channel);
        now->offset += now->piece;
        if (now->offset == now->nbytes) now->phase = LAST_ROUND;
        return POLL_MOVED;
    }
    if (!now->published) {
        Slot *slot = slot_of(channel, channel->rank, ++channel->round);
        fill(channel, slot);
        slot->signature = now->call.signature;
        atomic_store_explicit(&slot->round, channel->round, memory_order_release);
        if (now->checked) copy_own(channel);
        now->published = now->seen = 1;
        state = POLL_MOVED;
    }
    for (; now->seen < channel->size; now->seen++) {
        Slot *slot = slot_of(channel, peer_at(channel, now->seen), channel->round);
        if (atomic_load_explicit(&slot->round, memory_order_acquire) != channel->round)
            return state;
        now->disagreed |= slot->signature != now->call.signature;
    }
    wake_sleepers(channel->base.collective_word);
    channel->base.differs = now->disagreed;
    if (now->disagreed) return POLL_DONE;
    if (!now->checked) copy_own(channel);
    now->checked = 1;
    now->phase = drain(channel);
    now->published = 0;
    if (now->phase != FINISHED) return POLL_MOVED;
    if (now->choice)
        record_copy(now->choice, channel->addresses[0].willing, clock_now() - now->started,
                    now->nbytes);
    will_write(slot_of(channel, channel->rank, channel->round + 1), 1);
    if (now->nbytes > CELL_BYTES && !now->stacked && among(now->from, channel->rank))
        will_write(common_area(channel, channel->rank, channel->round + 1), now->nbytes);
    return POLL_DONE;
}
