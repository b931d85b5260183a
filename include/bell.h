/* Waiting on shared memory: spin briefly, then yield, then sleep on a futex. */
#ifndef ANYCOMM_BELL_H
#define ANYCOMM_BELL_H

#include <errno.h>
#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdint.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

/* Two cache lines, because processors prefetch them in pairs. */
#define APART _Alignas(128)

typedef struct {
    APART _Atomic uint32_t rings;
    _Atomic uint32_t sleepers;
} Bell;

enum { POLL_IDLE, POLL_DONE, POLL_MOVED };
typedef int (*Poll)(void *);

#define SPIN_POLLS 128
#define YIELD_SECONDS 300e-6
#define SWITCH_SECONDS 2e-6 /* a yield this long ran another thread */
#define HOG_SECONDS 1e-3    /* and one this long lost a whole time slice */

/* What recent yields said about this core. Hints, so races don't matter. */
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

/* Call after publishing anything that a sleeper may be polling for. */
static inline void bell_ring(Bell *bell) {
    atomic_thread_fence(memory_order_seq_cst);
    if (atomic_load_explicit(&bell->sleepers, memory_order_relaxed)) {
        atomic_fetch_add(&bell->rings, 1);
        syscall(SYS_futex, &bell->rings, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
    }
}

/* A few microseconds at most, and no system call. Spinning on a shared core only delays the peer. */
static inline int bell_spin(Poll poll, void *subject) {
    int state = poll(subject);
    for (int left = HINT(core_is_shared) ? 0 : SPIN_POLLS; state == POLL_IDLE && left; left--) {
        cpu_relax();
        state = poll(subject);
    }
    return state;
}

/* Polls until done (1), or until a signal comes or the seconds pass (0). */
static inline int bell_wait(Bell *bell, Poll poll, void *subject, double seconds) {
    double now = clock_now(), end = now + seconds, moved = now;
    for (;;) {
        int state = bell_spin(poll, subject);
        if (state == POLL_DONE) return 1;
        now = clock_now();
        if (now >= end) return 0;
        if (state == POLL_MOVED) {
            moved = now;
        } else if (now - moved < YIELD_SECONDS && HINT(yields_to_skip) <= 0) {
            sched_yield();
            double away = clock_now() - now;
            SET_HINT(core_is_shared, away > SWITCH_SECONDS);
            /* A sleeper preempts a busy thread when woken; a yielder waits for its slice to end. */
            if (away > HOG_SECONDS) SET_HINT(yields_to_skip, 16);
        } else {
            if (HINT(yields_to_skip) > 0) SET_HINT(yields_to_skip, HINT(yields_to_skip) - 1);
            double left = end - now;
            struct timespec span = {(time_t)left, (long)((left - (double)(time_t)left) * 1e9)};
            uint32_t rings = atomic_load(&bell->rings);
            atomic_fetch_add(&bell->sleepers, 1);
            atomic_thread_fence(memory_order_seq_cst);
            state = poll(subject);
            int interrupted = state == POLL_IDLE &&
                              syscall(SYS_futex, &bell->rings, FUTEX_WAIT, rings, &span, NULL, 0) &&
                              errno == EINTR;
            atomic_fetch_sub(&bell->sleepers, 1);
            if (state == POLL_DONE) return 1;
            if (interrupted) return 0;
        }
    }
}

#endif
