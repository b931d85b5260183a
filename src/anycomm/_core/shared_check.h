/* Shared memory in which the ranks of one communicator compare their calls before data moves.
   Each field has one writer: the rank that owns the entry, or one end of the pair. */
#include "wait.h"

#define RING_SIGNATURES 64

/* A rank passes a collective's check only once all have announced it, so two entries are enough. */
typedef struct {
    struct {
        APART _Atomic uint64_t number; /* of the collective, plus one */
        uint64_t signature, blocking;
    } collectives[2];
    WaitWord messages; /* this rank sleeps here while it waits for a message's check */
} RankEntry;

/* The signatures of the messages from one rank to another. The low byte tells laps apart. */
typedef struct {
    APART _Atomic uint64_t signatures[RING_SIGNATURES];
    APART _Atomic uint64_t accepted;
} PairRing;

/* Private counts of the messages to one peer. */
typedef struct {
    uint64_t offered, known_accepted;
} Sent;

typedef struct {
    int rank, size;
    WaitWord *collectives;
    RankEntry *entries;
    PairRing *rings;
    Sent *sent;
    int seen, agreed, blocking; /* of the ranks that have announced the current collective */
} SharedCheck;

/* A word that a sleeper expects to change. It needs no lock, since it holds no private state. */
typedef struct {
    _Atomic uint64_t *word;
    uint64_t mask, least, most; /* the wait is over once the masked word is in this range */
} Awaited;

static inline int has_changed(void *subject) {
    Awaited *awaited = subject;
    uint64_t value = atomic_load_explicit(awaited->word, memory_order_acquire) & awaited->mask;
    return awaited->least <= value && value <= awaited->most;
}

static inline size_t check_nbytes(size_t size) {
    return sizeof(WaitWord) + size * sizeof(RankEntry) + size * size * sizeof(PairRing);
}

static inline void check_attach(SharedCheck *check, char *memory) {
    check->collectives = (WaitWord *)memory;
    check->entries = (RankEntry *)(check->collectives + 1);
    check->rings = (PairRing *)(check->entries + check->size);
}

/* Collectives */

static inline void check_announce(SharedCheck *check, uint64_t number, uint64_t signature,
                                  int blocking) {
    __auto_type entry = &check->entries[check->rank].collectives[number & 1];
    entry->signature = signature;
    entry->blocking = (uint64_t)blocking;
    atomic_store_explicit(&entry->number, number + 1, memory_order_release);
    check->seen = 0;
    check->agreed = 1;
    check->blocking = blocking;
}

/* The first rank that has not been seen to announce this collective. */
static inline Awaited next_announcement(SharedCheck *check, uint64_t number) {
    int rank = check->seen < check->size ? check->seen : check->rank;
    return (Awaited){&check->entries[rank].collectives[number & 1].number, UINT64_MAX, number + 1,
                     UINT64_MAX};
}

static inline int all_announced(SharedCheck *check, uint64_t number, uint64_t signature) {
    for (; check->seen < check->size; check->seen++) {
        if (check->seen == check->rank) continue;
        Awaited awaited = next_announcement(check, number);
        if (!has_changed(&awaited)) return 0;
        __auto_type entry = &check->entries[check->seen].collectives[number & 1];
        check->agreed &= entry->signature == signature;
        check->blocking &= (int)entry->blocking;
    }
    /* Waking here, not on announcing, wakes sleepers once and keeps the fence off the way in. */
    wake_sleepers(check->collectives);
    return 1;
}

/* Messages */

static inline PairRing *ring_of(SharedCheck *check, int from, int to) {
    return &check->rings[(size_t)from * (size_t)check->size + (size_t)to];
}

static inline uint64_t with_lap(uint64_t signature, uint64_t number) {
    return signature << 8 | ((number / RING_SIGNATURES + 1) & 0xff);
}

static inline WaitWord *message_word(SharedCheck *check, int rank) {
    return &check->entries[rank].messages;
}

/* The peer has accepted `count` of this rank's messages. */
static inline Awaited acceptance(SharedCheck *check, int peer, uint64_t count) {
    return (Awaited){&ring_of(check, check->rank, peer)->accepted, UINT64_MAX, count, UINT64_MAX};
}

/* Reads the peer's cache line only if the last reading is not enough. */
static inline int has_accepted(SharedCheck *check, int peer, uint64_t count) {
    Sent *sent = &check->sent[peer];
    if (sent->known_accepted < count)
        sent->known_accepted =
            atomic_load_explicit(acceptance(check, peer, count).word, memory_order_acquire);
    return sent->known_accepted >= count;
}

/* How many messages the peer must have accepted before the ring has room for this one. */
static inline uint64_t accepted_before(uint64_t number) {
    return number < RING_SIGNATURES ? 0 : number - RING_SIGNATURES + 1;
}

static inline void check_offer(SharedCheck *check, int peer, uint64_t number, uint64_t signature) {
    check->sent[peer].offered = number + 1;
    atomic_store_explicit(&ring_of(check, check->rank, peer)->signatures[number % RING_SIGNATURES],
                          with_lap(signature, number), memory_order_release);
}

/* The peer has offered this message. */
static inline Awaited offer_from(SharedCheck *check, int peer, uint64_t number) {
    uint64_t lap = with_lap(0, number);
    return (Awaited){&ring_of(check, peer, check->rank)->signatures[number % RING_SIGNATURES], 0xff,
                     lap, lap};
}

/* Accepts a message that has been offered, if it has this signature. */
static inline int check_accept(SharedCheck *check, int peer, uint64_t number, uint64_t signature) {
    if (atomic_load(offer_from(check, peer, number).word) != with_lap(signature, number)) return 0;
    atomic_store_explicit(&ring_of(check, peer, check->rank)->accepted, number + 1,
                          memory_order_release);
    return 1;
}
