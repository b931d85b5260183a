/* Shared memory in which the ranks of one communicator compare their calls before data moves. */
#include "bell.h"

#define ENVELOPES 64

/* A rank leaves a collective's meeting only once all have come, so two entries are enough. */
typedef struct {
    struct {
        APART _Atomic uint64_t number; /* of the collective, plus one */
        uint64_t signature, blocking;
    } entries[2];
    Bell bell; /* rung for messages */
} Seat;

/* The signatures of the messages from one rank to another. The low byte tells laps apart. */
typedef struct {
    APART _Atomic uint64_t envelopes[ENVELOPES];
    APART _Atomic uint64_t accepted;
} Tray;

typedef struct {
    uint64_t offered, known_accepted, accepted;
} Counts;

typedef struct {
    int rank, size;
    Bell *bell; /* rung for collectives */
    Seat *seats;
    Tray *trays;
    Counts *counts; /* private, one for each peer */
    uint64_t number, signature;
    int seen, agreed, blocking;
} Board;

typedef struct {
    Board *board;
    int peer;
    uint64_t accepted;
} Watch;

static inline size_t board_nbytes(size_t size) {
    return sizeof(Bell) + size * sizeof(Seat) + size * size * sizeof(Tray);
}

static inline void board_attach(Board *board, char *memory) {
    board->bell = (Bell *)memory;
    board->seats = (Seat *)(board->bell + 1);
    board->trays = (Tray *)(board->seats + board->size);
}

static inline void board_arrive(Board *board, uint64_t number, uint64_t signature, int blocking) {
    __auto_type entry = &board->seats[board->rank].entries[number & 1];
    entry->signature = signature;
    entry->blocking = (uint64_t)blocking;
    atomic_store_explicit(&entry->number, number + 1, memory_order_release);
    board->number = number;
    board->signature = signature;
    board->seen = 0;
    board->agreed = 1;
    board->blocking = blocking;
}

static inline int board_met(void *subject) {
    Board *board = subject;
    for (; board->seen < board->size; board->seen++) {
        if (board->seen == board->rank) continue;
        __auto_type entry = &board->seats[board->seen].entries[board->number & 1];
        if (atomic_load_explicit(&entry->number, memory_order_acquire) != board->number + 1)
            return POLL_IDLE;
        board->agreed &= entry->signature == board->signature;
        board->blocking &= (int)entry->blocking;
    }
    /* Ringing here, not on arrival, wakes the sleepers once and keeps the fence off the way in. */
    bell_ring(board->bell);
    return POLL_DONE;
}

static inline Tray *board_tray(Board *board, int from, int to) {
    return &board->trays[(size_t)from * (size_t)board->size + (size_t)to];
}

static inline uint64_t board_envelope(uint64_t signature, uint64_t number) {
    return signature << 8 | ((number / ENVELOPES + 1) & 0xff);
}

/* Done once the peer has accepted `watch->accepted` of this rank's messages. */
static inline int board_accepted(void *subject) {
    Watch *watch = subject;
    Counts *counts = &watch->board->counts[watch->peer];
    if (counts->known_accepted < watch->accepted) {
        Tray *tray = board_tray(watch->board, watch->board->rank, watch->peer);
        counts->known_accepted = atomic_load_explicit(&tray->accepted, memory_order_acquire);
    }
    return counts->known_accepted >= watch->accepted;
}

/* How many messages the peer must have accepted before there is room for another envelope. */
static inline uint64_t board_room(Board *board, int peer) {
    uint64_t offered = board->counts[peer].offered;
    return offered < ENVELOPES ? 0 : offered - ENVELOPES + 1;
}

static inline void board_offer(Board *board, int peer, uint64_t signature) {
    uint64_t number = board->counts[peer].offered++;
    atomic_store_explicit(&board_tray(board, board->rank, peer)->envelopes[number % ENVELOPES],
                          board_envelope(signature, number), memory_order_release);
}

static inline void board_ring(Board *board, int peer) { bell_ring(&board->seats[peer].bell); }

static inline uint64_t board_next(Board *board, int peer) {
    Tray *tray = board_tray(board, peer, board->rank);
    return atomic_load_explicit(&tray->envelopes[board->counts[peer].accepted % ENVELOPES],
                                memory_order_acquire);
}

static inline int board_offered(void *subject) {
    Watch *watch = subject;
    uint64_t lap = board_envelope(0, watch->board->counts[watch->peer].accepted);
    return (board_next(watch->board, watch->peer) & 0xff) == lap;
}

/* Takes the peer's next envelope, if it has this signature. */
static inline int board_accept(Board *board, int peer, uint64_t signature) {
    Counts *counts = &board->counts[peer];
    if (board_next(board, peer) != board_envelope(signature, counts->accepted)) return 0;
    atomic_store_explicit(&board_tray(board, peer, board->rank)->accepted, ++counts->accepted,
                          memory_order_release);
    bell_ring(&board->seats[peer].bell);
    return 1;
}

static inline Bell *board_own_bell(Board *board) { return &board->seats[board->rank].bell; }
