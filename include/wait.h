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

/* Polls until done (1), or until a signal comes or the seconds pass (0). `idle` is how long the
   caller has already waited with no progress. */
static inline int wait_on(WaitWord *word, Poll poll, void *subject, double seconds, double idle) {
    double now = clock_now(), end = now + seconds, moved = now - idle;
    for (;;) {
        int state = spin_on(poll, subject);
        if (state == POLL_DONE) return 1;
        now = clock_now();
        if (now >= end) return 0;
        if (state == POLL_MOVED) {
            moved = now;
        } else if (now - moved < YIELD_SECONDS && HINT(yields_to_skip) <= 0) {
            yield_core(now);
        } else {
            if (HINT(yields_to_skip) > 0) SET_HINT(yields_to_skip, HINT(yields_to_skip) - 1);
            double left = end - now;
            struct timespec span = {(time_t)left, (long)((left - (double)(time_t)left) * 1e9)};
            uint32_t wakes = atomic_load(&word->wakes);
            atomic_fetch_add(&word->sleepers, 1);
            atomic_thread_fence(memory_order_seq_cst);
            state = poll(subject);
            int interrupted = state == POLL_IDLE &&
                              syscall(SYS_futex, &word->wakes, FUTEX_WAIT, wakes, &span, NULL, 0) &&
                              errno == EINTR;
            atomic_fetch_sub(&word->sleepers, 1);
            if (state == POLL_DONE) return 1;
            if (interrupted) return 0;
        }
    }
}

#endif
