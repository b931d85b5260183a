/* Messages between two ranks: through shared memory when small, and in one copy when large.

   A rank keeps each block that it reads, and sends its next piece in it, since those lines are in
   its own cache. Traffic that goes one way leaves the sender no blocks, and so uses the ring. */
#include "channel.h"

#define SINGLE_COPY_BYTES (64 << 10)
#define TRADE_BYTES (128 << 10)
#define CLAIM_BYTES (4 << 20)
_Static_assert(PIECE_BYTES < SINGLE_COPY_BYTES, "message_try must not announce a single copy");

#define LOAD(word) atomic_load_explicit(&(word), memory_order_acquire)
#define STORE(word, value) atomic_store_explicit(&(word), value, memory_order_release)

static Pipe *pipe_of(Channel *channel, int from, int to) {
    size_t index = (size_t)from * (size_t)channel->size + (size_t)to;
    return (Pipe *)(channel->pipes + index * channel->pipe_bytes);
}

/* Where the next piece starts, as a count of bytes: a piece never wraps around the ring. */
static uint64_t place(Channel *channel, uint64_t bytes, size_t nbytes) {
    size_t left = channel->ring_bytes - (bytes & (channel->ring_bytes - 1));
    return nbytes <= left ? bytes : bytes + left;
}

static char *in_ring(Channel *channel, Pipe *pipe, uint64_t bytes) {
    return (char *)(pipe + 1) + (bytes & (channel->ring_bytes - 1));
}

static char *in_block(Channel *channel, int peer, int block) {
    int ours = block / BLOCKS == (channel->rank > peer);
    Pipe *pipe = ours ? pipe_of(channel, channel->rank, peer) : pipe_of(channel, peer, channel->rank);
    return (char *)(pipe + 1) + channel->ring_bytes + (size_t)(block % BLOCKS) * channel->block_bytes;
}

static int in_one_copy(Channel *channel, Transfer *transfer) {
    size_t nbytes = transfer->nbytes;
    if (!channel->single_copy || nbytes < SINGLE_COPY_BYTES || transfer->moved) return 0;
    size_t held = (size_t)channel->hands[transfer->peer].count * channel->block_bytes;
    return nbytes > smaller(held, TRADE_BYTES) || !trading_beats_one_copy();
}

static int has_room(Channel *channel, End *end, Pipe *pipe, uint64_t until) {
    for (int fresh = 0;; fresh = 1) {
        if (end->cells - end->cells_read < CELLS && until - end->bytes_read <= channel->ring_bytes)
            return 1;
        if (fresh) return 0;
        end->cells_read = LOAD(pipe->cells_read);
        end->bytes_read = LOAD(pipe->bytes_read);
    }
}

/* Copies one unclaimed piece of a granted message. Either end may be away, or do half. */
static int copy_piece(Channel *channel, Pipe *pipe, Transfer *transfer, char *remote, int writing) {
    size_t total = transfer->nbytes;
    if (LOAD(pipe->claimed) >= total) return 0;
    size_t piece = pipe->piece;
    size_t start = atomic_fetch_add(&pipe->claimed, piece);
    if (start >= total) return 0;
    /* The receiver takes pieces from the front and the sender from the back, so that in a
       repeated transfer each keeps to the memory that its cache already has. */
    size_t pieces = (total + piece - 1) / piece;
    size_t index = writing ? pieces - 1 - transfer->moved : transfer->moved;
    transfer->moved++;
    start = index * piece;
    piece = smaller(piece, total - start);
    if (!copy_remote(channel, transfer->peer, transfer->data + start, remote + start, piece, writing))
        return 0;
    if (atomic_fetch_add(&pipe->copied, piece) + piece == total)
        wake_sleepers(&channel->desks[transfer->peer].wait_word);
    return 1;
}

static int send_step(Channel *channel, End *end, Transfer *transfer) {
    Pipe *pipe = pipe_of(channel, channel->rank, transfer->peer);
    if (transfer->announced) {
        if (LOAD(pipe->granted) != end->cells) return POLL_IDLE;
        int moved = !channel->queued[1] && copy_piece(channel, pipe, transfer, pipe->destination, 1);
        return LOAD(pipe->copied) == transfer->nbytes ? POLL_DONE : moved ? POLL_MOVED : POLL_IDLE;
    }
    Cell *cell = &pipe->cells[end->cells % CELLS];
    size_t piece = smaller(transfer->nbytes - transfer->moved, channel->block_bytes);
    if (in_one_copy(channel, transfer)) piece = 0;
    Hand *hand = &channel->hands[transfer->peer];
    int by_ring = piece > CELL_BYTES && !hand->count;
    uint64_t start = end->bytes, until = start;
    if (by_ring) {
        start = place(channel, start, piece);
        until = start + whole_lines(piece);
    }
    if (!has_room(channel, end, pipe, until)) return POLL_IDLE;
    if (piece > CELL_BYTES) {
        int block = by_ring ? -1 : hand->blocks[--hand->count];
        char *to = by_ring ? in_ring(channel, pipe, start) : in_block(channel, transfer->peer, block);
        copy_shared(to, transfer->data + transfer->moved, piece);
        cell->block = block;
    } else if (piece) {
        copy(cell->data, transfer->data + transfer->moved, piece);
    } else {
        cell->address = transfer->data;
        transfer->announced = 1;
    }
    cell->nbytes = (uint32_t)piece;
    cell->total = transfer->nbytes;
    STORE(cell->number, ++end->cells);
    end->bytes = until;
    transfer->moved += piece;
    wake_sleepers(&channel->desks[transfer->peer].wait_word);
    will_write(&pipe->cells[end->cells % CELLS], 1);
    if (by_ring) will_write(in_ring(channel, pipe, place(channel, until, piece)), piece);
    return transfer->moved == transfer->nbytes ? POLL_DONE : POLL_MOVED;
}

static int receive_step(Channel *channel, End *end, Transfer *transfer) {
    Pipe *pipe = pipe_of(channel, transfer->peer, channel->rank);
    Cell *cell = &pipe->cells[end->cells % CELLS];
    WaitWord *sender = &channel->desks[transfer->peer].wait_word;
    if (LOAD(cell->number) != end->cells + 1) return POLL_IDLE;
    if (cell->total != transfer->nbytes) {
        channel->error = EMSGSIZE;
        channel->error_peer = transfer->peer;
        return POLL_IDLE;
    }
    size_t piece = cell->nbytes;
    if (piece > CELL_BYTES && cell->block >= 0) {
        Hand *hand = &channel->hands[transfer->peer];
        char *from = in_block(channel, transfer->peer, cell->block);
        copy_shared(transfer->data + transfer->moved, from, piece);
        hand->blocks[hand->count++] = cell->block;
    } else if (piece > CELL_BYTES) {
        uint64_t start = place(channel, end->bytes, piece);
        copy_shared(transfer->data + transfer->moved, in_ring(channel, pipe, start), piece);
        end->bytes = start + whole_lines(piece);
        STORE(pipe->bytes_read, end->bytes);
    } else if (piece) {
        copy(transfer->data + transfer->moved, cell->data, piece);
    } else {
        if (!transfer->announced) {
            transfer->announced = 1;
            pipe->destination = transfer->data;
            /* A rank that sends too is in an exchange, where the sender has its own copying to do. */
            size_t share = channel->queued[0] ? transfer->nbytes : whole_lines((transfer->nbytes + 1) / 2);
            pipe->piece = smaller(share, CLAIM_BYTES);
            STORE(pipe->claimed, 0);
            STORE(pipe->copied, 0);
            STORE(pipe->granted, end->cells + 1);
            wake_sleepers(sender);
        }
        int moved = copy_piece(channel, pipe, transfer, cell->address, 0);
        if (LOAD(pipe->copied) != transfer->nbytes) return moved ? POLL_MOVED : POLL_IDLE;
        transfer->moved = transfer->nbytes;
    }
    transfer->moved += piece;
    STORE(pipe->cells_read, ++end->cells);
    wake_sleepers(sender);
    return transfer->moved == transfer->nbytes ? POLL_DONE : POLL_MOVED;
}

static int step(Channel *channel, int index, Transfer *transfer) {
    End *end = &channel->ends[index];
    return (index < channel->size ? send_step : receive_step)(channel, end, transfer);
}

/* Completes a message of one piece at once, or does nothing. */
int message_try(Channel *channel, int receiving, int peer, char *data, size_t nbytes) {
    int index = receiving * channel->size + peer;
    if (channel->ends[index].first || nbytes > channel->block_bytes) return 0;
    Transfer transfer = {.data = data, .nbytes = nbytes, .peer = peer};
    /* A receive is usually posted when its sender is a moment from writing. */
    for (int tries = receiving && !HINT(core_is_shared) ? 32 : 1; tries--; cpu_relax())
        if (step(channel, index, &transfer) == POLL_DONE) return 1;
    return 0;
}

void message_queue(Channel *channel, int receiving, Transfer *transfer) {
    int index = receiving * channel->size + transfer->peer;
    End *end = &channel->ends[index];
    if (end->first) {
        end->last->next = transfer;
    } else {
        end->first = transfer;
        channel->busy[channel->busy_count++] = index;
    }
    end->last = transfer;
    ++*transfer->unfinished;
    channel->queued[receiving]++;
}

/* Takes one step on every pipe that has work; true if anything moved. */
int messages_advance(Channel *channel) {
    int moved = 0;
    for (int at = 0; at < channel->busy_count && !channel->error; at++) {
        End *end = &channel->ends[channel->busy[at]];
        Transfer *transfer = end->first;
        int state = step(channel, channel->busy[at], transfer);
        moved |= state != POLL_IDLE;
        if (state == POLL_DONE) {
            end->first = transfer->next;
            --*transfer->unfinished;
            channel->queued[channel->busy[at] >= channel->size]--;
            if (!end->first) channel->busy[at--] = channel->busy[--channel->busy_count];
        }
    }
    return moved;
}
