/* Messages between two ranks: through shared memory when small, and in one copy when large.

   A rank keeps each block that it reads, and sends its next piece in it, since those lines are in
   its own cache. Traffic that goes one way leaves the sender no blocks, and so uses the ring. */
#include "channel.h"

#define CLAIM_BYTES (4 << 20)

#define LOAD(word) atomic_load_explicit(&(word), memory_order_acquire)
#define STORE(word, value) atomic_store_explicit(&(word), value, memory_order_release)

/* A message's stage. In a single copy, `moved` counts the pieces that this end has claimed. */
enum { NEW, IN_PIECES, TO_OFFER, IN_ONE_COPY };

static uint64_t tag_of(Message *message) {
    return message->signature ^ message->span.nbytes * 0x9E3779B97F4A7C15u;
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
    Pipe *pipe = channel->ends[ours * channel->size + peer].pipe;
    return (char *)(pipe + 1) + channel->ring_bytes +
           (size_t)(block % BLOCKS) * channel->block_bytes;
}

static int has_room(Channel *channel, End *end, uint64_t until) {
    for (int fresh = 0;; fresh = 1) {
        if (end->cells - end->cells_read < CELLS && until - end->bytes_read <= channel->ring_bytes)
            return 1;
        if (fresh) return 0;
        end->cells_read = LOAD(end->pipe->cells_read);
        end->bytes_read = LOAD(end->pipe->bytes_read);
    }
}

/* Copies one unclaimed piece of a granted message. Either end may be away, or do half. */
static int copy_piece(Channel *channel, Pipe *pipe, Message *message, char *remote) {
    size_t total = message->span.nbytes;
    if (LOAD(pipe->claimed) >= total) return 0;
    size_t piece = pipe->piece;
    if (atomic_fetch_add(&pipe->claimed, piece) >= total) return 0;
    /* The receiver takes pieces from the front and the sender from the back, so that in a
       repeated transfer each keeps to the memory that its cache already has. */
    size_t pieces = (total + piece - 1) / piece;
    size_t start = (message->sending ? pieces - 1 - message->moved : message->moved) * piece;
    message->moved++;
    piece = smaller(piece, total - start);
    if (!copy_remote(channel, message->peer, message->span.data + start, remote + start, piece,
                     message->sending))
        return 0;
    if (atomic_fetch_add(&pipe->copied, piece) + piece == total)
        wake_sleepers(&channel->areas[message->peer].messages);
    return 1;
}

static void choose(Channel *channel, End *end, Message *message) {
    Span *span = &message->span;
    int may_copy_once = channel->single_copy && !span->layout && span->nbytes >= SINGLE_COPY_BYTES;
    end->choice = may_copy_once ? choice_for(end->choices, span->nbytes) : NULL;
    message->stage = IN_PIECES;
    if (!end->choice) return;
    /* In an exchange two different ways would leave one rank most of the work, so the higher rank
       follows the lower. */
    End *back = &channel->ends[message->peer];
    int follows = message->peer < channel->rank && back->latest_bytes &&
                  choice_for(end->choices, back->latest_bytes) == end->choice;
    if (follows ? back->latest_single : prefers_single_copy(end->choice)) message->stage = TO_OFFER;
    back->latest_bytes = 0;
    end->started = clock_now();
}

static int send_step(Channel *channel, End *end, Message *message) {
    Pipe *pipe = end->pipe;
    Span *span = &message->span;
    if (message->stage == IN_ONE_COPY) {
        if (LOAD(pipe->granted) != end->cells) return POLL_IDLE;
        if (pipe->destination) {
            int moved = pipe->wants_help && !channel->queued[0] &&
                        copy_piece(channel, pipe, message, pipe->destination);
            return LOAD(pipe->copied) == span->nbytes ? POLL_DONE : moved ? POLL_MOVED : POLL_IDLE;
        }
        message->stage = IN_PIECES, end->choice = NULL;
    }
    if (message->stage == NEW) choose(channel, end, message);
    Cell *cell = &pipe->cells[end->cells % CELLS];
    FreeBlocks *own = &channel->free_blocks[message->peer];
    int single = message->stage == TO_OFFER;
    size_t piece = single ? 0 : smaller(span->nbytes - message->moved, channel->block_bytes);
    int by_ring = piece > CELL_BYTES && !own->count;
    uint64_t start = end->bytes, until = start;
    if (by_ring) {
        start = place(channel, start, piece);
        until = start + whole_lines(piece);
    }
    if (!has_room(channel, end, until)) return POLL_IDLE;
    if (single) {
        cell->address = span->data;
    } else if (piece > CELL_BYTES) {
        int block = by_ring ? -1 : own->blocks[--own->count];
        char *to =
            by_ring ? in_ring(channel, pipe, start) : in_block(channel, message->peer, block);
        copy_shared(to, span, message->moved, piece, 1);
        cell->block = block;
    } else {
        copy_shared(cell->data, span, message->moved, piece, 1);
    }
    cell->nbytes = single ? SINGLE_COPY : (uint32_t)piece;
    cell->tag = tag_of(message);
    STORE(cell->number, ++end->cells);
    end->bytes = until;
    message->moved += piece;
    message->stage = single ? IN_ONE_COPY : IN_PIECES;
    wake_sleepers(&channel->areas[message->peer].messages);
    will_write(&pipe->cells[end->cells % CELLS], 1);
    if (by_ring) will_write(in_ring(channel, pipe, place(channel, until, piece)), piece);
    return message->moved == span->nbytes ? POLL_DONE : POLL_MOVED;
}

/* Answers the sender's offer of a single copy, which only a contiguous array can take. */
static void grant(Channel *channel, End *end, Message *message) {
    Pipe *pipe = end->pipe;
    size_t nbytes = message->span.nbytes;
    message->stage = message->span.layout ? IN_PIECES : IN_ONE_COPY;
    pipe->destination = message->span.layout ? NULL : message->span.data;
    /* A rank that sends too is in an exchange, where the sender has its own copying to do. */
    pipe->wants_help = !channel->queued[1];
    pipe->piece = smaller(pipe->wants_help ? whole_lines((nbytes + 1) / 2) : nbytes, CLAIM_BYTES);
    STORE(pipe->claimed, 0);
    STORE(pipe->copied, 0);
    STORE(pipe->granted, end->cells + 1);
    wake_sleepers(&channel->areas[message->peer].messages);
}

static int receive_step(Channel *channel, End *end, Message *message) {
    Pipe *pipe = end->pipe;
    Span *span = &message->span;
    Cell *cell = &pipe->cells[end->cells % CELLS];
    if (LOAD(cell->number) != end->cells + 1) return POLL_IDLE;
    message->differs = cell->tag != tag_of(message);
    if (message->differs) return POLL_IDLE;
    size_t piece = cell->nbytes;
    if (piece == SINGLE_COPY) {
        if (message->stage == NEW) grant(channel, end, message);
        if (message->stage == IN_ONE_COPY) {
            int moved = copy_piece(channel, pipe, message, cell->address);
            if (LOAD(pipe->copied) != span->nbytes) return moved ? POLL_MOVED : POLL_IDLE;
            message->moved = span->nbytes;
        }
        piece = 0;
    } else if (piece <= CELL_BYTES) {
        copy_shared(cell->data, span, message->moved, piece, 0);
    } else if (cell->block >= 0) {
        FreeBlocks *own = &channel->free_blocks[message->peer];
        copy_shared(in_block(channel, message->peer, cell->block), span, message->moved, piece, 0);
        own->blocks[own->count++] = cell->block;
    } else {
        uint64_t start = place(channel, end->bytes, piece);
        copy_shared(in_ring(channel, pipe, start), span, message->moved, piece, 0);
        end->bytes = start + whole_lines(piece);
        STORE(pipe->bytes_read, end->bytes);
    }
    message->moved += piece;
    STORE(pipe->cells_read, ++end->cells);
    wake_sleepers(&channel->areas[message->peer].messages);
    return message->moved == span->nbytes ? POLL_DONE : POLL_MOVED;
}

static int step(Channel *channel, End *end, Message *message) {
    int state =
        message->sending ? send_step(channel, end, message) : receive_step(channel, end, message);
    message->finished = state == POLL_DONE;
    size_t nbytes = message->span.nbytes;
    int single = message->stage == IN_ONE_COPY;
    if (!message->finished || nbytes < SINGLE_COPY_BYTES) return state;
    if (end->choice) record_copy(end->choice, single, clock_now() - end->started, nbytes);
    end->latest_bytes = nbytes, end->latest_single = single;
    return state;
}

/* A send takes its first step here, so that its receiver can start. A small receive may finish. */
void message_post(CompiledChannel *base, Message *message) {
    Channel *channel = (Channel *)base;
    int index = message->sending * channel->size + message->peer;
    End *end = &channel->ends[index];
    message->channel = base, message->next = NULL, message->moved = 0, message->stage = NEW;
    message->finished = message->differs = 0;
    if (end->first) {
        end->last->next = message;
    } else {
        if ((message->sending || message->span.nbytes <= channel->block_bytes) &&
            step(channel, end, message) == POLL_DONE)
            return;
        end->first = message;
        channel->busy[channel->busy_count++] = index;
    }
    end->last = message;
    channel->queued[message->sending]++;
    base->posted_bytes += message->span.nbytes;
}

/* Takes one step on every pipe that has a message. */
int message_poll(void *subject) {
    Message *awaited = subject;
    Channel *channel = (Channel *)awaited->channel;
    int moved = 0;
    for (int at = 0; at < channel->busy_count && !awaited->finished && !channel->base.error; at++) {
        End *end = &channel->ends[channel->busy[at]];
        Message *message = end->first;
        int state = step(channel, end, message);
        moved |= state != POLL_IDLE;
        if (state == POLL_DONE) {
            end->first = message->next;
            channel->queued[message->sending]--;
            channel->base.posted_bytes -= message->span.nbytes;
            if (!end->first) channel->busy[at--] = channel->busy[--channel->busy_count];
        }
    }
    if (awaited->finished || awaited->differs || channel->base.error) return POLL_DONE;
    return moved ? POLL_MOVED : POLL_IDLE;
}

int message_has_come(CompiledChannel *base, int peer) {
    End *end = &((Channel *)base)->ends[peer];
    return LOAD(end->pipe->cells[end->cells % CELLS].number) == end->cells + 1;
}
