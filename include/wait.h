/* Waiting on shared memory: spin briefly, then yield, then sleep on a futex. */
#ifndef ANYCOMM_WAIT_H
#define ANYCOMM_WAIT_H

#include <errno.h>
#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdint.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

/* Gives a field two cache lines of its own, because processors prefetch lines in pairs. */
#define APART _Alignas(128)

/* A futex that waiters sleep on. Any thread of any process that maps it may use it. */
typedef struct {
    APART _Atomic uint32_t wakes;
    _Atomic uint32_t sleepers;
} WaitWord;

/* A poll did nothing, finished, or made progress without finishing. */
enum { POLL_IDLE, POLL_DONE, POLL_MOVED };
typedef int (*Poll)(void *);

#define SPIN_POLLS 128
#define YIELD_SECONDS 300e-6
#define SWITCH_SECONDS 2e-6 /* a yield that took this long let another thread run */
#define HOG_SECONDS 1e-3    /* a yield that took this long lost a whole time slice */

/* What recent yields showed about this core. Any thread may write them: they are only hints. */
static _Atomic int core_is_shared, yields_to_skip;
#define HINT(name) atomic_load_explicit(&name, memory_order_relaxed)
#define SET_HINT(name, value) atomic_store_explicit(&name, value, memory_order_relaxed)

static inline double clock_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

static inline void cpu_relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

/* Spinning on a core that another thread wants only delays that thread, which may be the peer. */
static inline int may_spin(void) { return !HINT(core_is_shared); }

static inline void yield_core(double now) {
    sched_yield();
    double away = clock_now() - now;
    SET_HINT(core_is_shared, away > SWITCH_SECONDS);
    /* A sleeper preempts a busy thread when woken; a yielder waits for its time slice to end. */
    if (away > HOG_SECONDS) SET_HINT(yields_to_skip, 16);
}

/* Call this after publishing anything that a sleeper may be polling for. */
static inline void wake_sleepers(WaitWord *word) {
    atomic_thread_fence(memory_order_seq_cst);
    if (atomic_load_explicit(&word->sleepers, memory_order_relaxed)) {
        atomic_fetch_add(&word->wakes, 1);
        syscall(SYS_futex, &word->wakes, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
    }
}

/* Polls for a few microseconds at most, with no system call. */
static inline int spin_on(Poll poll, void *subject) {
    int state = poll(subject);
    for (int left = may_spin() ? SPIN_POLLS : 0; state == POLL_IDLE && left; left--) {
        cpu_relax();
        state = poll(subject);
    }
    return state;
}

/* Polls, spinning and yielding, until it is done, the clock passes `end` (POLL_MOVED), or it is
   time to sleep (POLL_IDLE). `idle` is how long the caller has already waited with no progress. */
static inline int poll_eagerly(Poll poll, void *subject, double end, double idle) {
    double moved = clock_now() - idle;
    for (;;) {
        int state = spin_on(poll, subject);
        if (state == POLL_DONE) return POLL_DONE;
        double now = clock_now();
        if (now >= end) return POLL_MOVED;
        if (state == POLL_MOVED) {
            moved = now;
        } else if (HINT(yields_to_skip) > 0) {
            SET_HINT(yields_to_skip, HINT(yields_to_skip) - 1);
            return POLL_IDLE;
        } else if (now - moved < YIELD_SECONDS) {
            yield_core(now);
        } else {
            return POLL_IDLE;
        }
    }
}

/* Polls while that makes progress, for a few milliseconds at most, and never waits. */
static inline int poll_while_moving(Poll poll, void *subject) {
    int state = poll(subject);
    if (state != POLL_MOVED) return state;
    for (double end = clock_now() + 2e-3; state == POLL_MOVED && clock_now() < end;)
        state = poll(subject);
    return state == POLL_DONE ? POLL_DONE : POLL_MOVED;
}

/* To sleep: `add_sleeper`, poll once more, `sleep_until` if that was idle, and `remove_sleeper`. */
static inline uint32_t add_sleeper(WaitWord *word) {
    uint32_t wakes = atomic_load(&word->wakes);
    atomic_fetch_add(&word->sleepers, 1);
    atomic_thread_fence(memory_order_seq_cst);
    return wakes;
}

/* True if a signal ended the sleep. */
static inline int sleep_until(WaitWord *word, uint32_t wakes, double end) {
    double left = end - clock_now();
    if (left <= 0) return 0;
    struct timespec span = {(time_t)left, (long)((left - (double)(time_t)left) * 1e9)};
    return syscall(SYS_futex, &word->wakes, FUTEX_WAIT, wakes, &span, NULL, 0) && errno == EINTR;
}

static inline void remove_sleeper(WaitWord *word) { atomic_fetch_sub(&word->sleepers, 1); }

/* Polls until done (1), or until a signal comes or the seconds pass (0). */
static inline int wait_on(WaitWord *word, Poll poll, void *subject, double seconds, double idle) {
    double end = clock_now() + seconds;
    for (;;) {
        int state = poll_eagerly(poll, subject, end, idle);
        if (state != POLL_IDLE) return state == POLL_DONE;
        uint32_t wakes = add_sleeper(word);
        state = poll(subject);
        int interrupted = state == POLL_IDLE && sleep_until(word, wakes, end);
        remove_sleeper(word);
        if (state == POLL_DONE || interrupted) return state == POLL_DONE;
        idle = 0;
    }
}

#endif
